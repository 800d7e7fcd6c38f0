# Under fdhw-stub, a shared libgcc would be loaded ahead of the newer one that a program may need.
LIBRARIES = {"libfdhw_stub_core.so": ["-static-libgcc"]}
