"""One model of time: kernels as arrays, the constants that time them, and the fit of those to measurements."""
