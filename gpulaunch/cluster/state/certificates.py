"""A cluster's own certificate authority, and the one certificate that it ever signs."""

from __future__ import annotations

from datetime import UTC, datetime

from gpulaunch.cluster.host import rundir

# Valid for ever, so that neither a long life nor a host's wrong clock can break a cluster.
_NOT_BEFORE = datetime(1970, 1, 1, tzinfo=UTC)
_NOT_AFTER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


def make_keys(run: str) -> dict[str, bytes]:
    """The files by name. The authority's key is thrown away."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import NameOID

    keys = {role: ec.generate_private_key(ec.SECP256R1()) for role in ("authority", "member")}
    signer = keys["authority"]
    pem = serialization.Encoding.PEM

    def name(role: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"gpulaunch {role} {run}")])

    def certify(role: str) -> bytes:
        public = keys[role].public_key()
        is_authority = role == "authority"
        usage = x509.KeyUsage(True, False, False, False, False, is_authority, False, False, False)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(name(role))
            .issuer_name(name("authority"))
            .public_key(public)
            .serial_number(x509.random_serial_number())
            .not_valid_before(_NOT_BEFORE)
            .not_valid_after(_NOT_AFTER)
            .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .add_extension(issuer, critical=False)
            .sign(signer, hashes.SHA256())
            .public_bytes(pem)
        )

    private = keys["member"].private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return {rundir.CA: certify("authority"), rundir.KEY: private + certify("member")}
