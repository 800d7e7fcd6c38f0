LIBRARIES = {"libfdhw_stub_paddle_mobile.so": ["-lfdhw_stub_core"]}
