// A stand-in for a model: gradient descent on the distance to a target that differs by rank.

struct Args {
  float *weights, *gradients;
  unsigned count, rank;
};

#define EACH(i, count) for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)

extern "C" __global__ void backward(Args a) {
  EACH(i, a.count) a.gradients[i] = a.weights[i] - float(i % 1000 + 2 * a.rank);
}

extern "C" __global__ void descend(Args a) {
  EACH(i, a.count) a.weights[i] -= 0.5f * a.gradients[i];
}
