LIBRARIES = {
    "libfdhw_stub_sophgo.so": ["-lfdhw_stub_core"],
    "libfdhw_stub_sophgo_0_5_0.so": ["-DOLDER_LAYOUT", "-lfdhw_stub_core"],
}
