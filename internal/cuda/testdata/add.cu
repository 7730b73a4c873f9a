// The emulator's twin of add.ptx.
struct Args {
  uint32_t* words;
  uint32_t count, addend;
};

extern "C" void add(const void* raw) {
  const Args& args = *static_cast<const Args*>(raw);
  for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < args.count; i += gridDim.x * blockDim.x) {
    args.words[i] += args.addend;
  }
}
