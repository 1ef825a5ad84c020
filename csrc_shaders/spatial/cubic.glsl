// The weights of Keys' cubic with a = -0.75, for a distance of up to one pixel, and of one to two.
float near(float x) { return (1.25 * x - 2.25) * x * x + 1.0; }
float far(float x) { return ((-0.75 * x + 3.75) * x - 6.0) * x + 3.0; }
