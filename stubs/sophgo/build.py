LINKED = ("-lfdhw_stub_core", "-lm", "-lstdc++")  # the last, to throw as the vendor's runtime does
LIBRARIES = {
    "libfdhw_stub_sophgo.so": [*LINKED],
    "libfdhw_stub_sophgo_0_5_0.so": ["-DOLDER_LAYOUT", *LINKED],
}
