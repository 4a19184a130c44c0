"""The hosts' half of `--sync`, `put`, `get` and `clean`.

A file travels as an *object*: its content, under the name of its digest. A *manifest* lists the
files of a tree, and is made of objects too, so a host is sent only the objects that it lacks.
"""
