"""Other libraries' signatures and conventions on nearfar's kernels: `torch`, `caffe2` and `paddle`."""
