LIBRARIES = {"libfdhw_stub_core.so": []}
