// The window of a convolution or pooling. It is fixed for a layer, so it goes in specialization constants, while the
// batch and image size go in push constants.
layout(constant_id = 70) const int KERNEL_H = 1;
layout(constant_id = 71) const int KERNEL_W = 1;
layout(constant_id = 72) const int STRIDE_H = 1;
layout(constant_id = 73) const int STRIDE_W = 1;
layout(constant_id = 74) const int PADDING_H = 0;
layout(constant_id = 75) const int PADDING_W = 0;
layout(constant_id = 76) const int DILATION_H = 1;
layout(constant_id = 77) const int DILATION_W = 1;
#ifdef VOLUME
layout(constant_id = 60) const int KERNEL_D = 1;
layout(constant_id = 61) const int STRIDE_D = 1;
layout(constant_id = 62) const int PADDING_D = 0;
layout(constant_id = 63) const int DILATION_D = 1;
#endif
