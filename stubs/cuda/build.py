LIBRARIES = {"libfdhw_stub_cuda.so": ["-lfdhw_stub_core", "-ldl"]}
