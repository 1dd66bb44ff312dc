"""Weight formats, and the conversions between floats, plain codes and the kernels' tiles."""
