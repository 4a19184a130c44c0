"""Start, stop, status and logs; the cluster's record and certificates. Nothing here prints."""
