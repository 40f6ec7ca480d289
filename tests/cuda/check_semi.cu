// Runs every 2:4 plan, not only the one that would be chosen, on shapes at the seams, with junk in all
// padding.
#include "semi_case.cuh"

using namespace jaxsparse;
using namespace jaxsparse::semi;

// Expands the weight and packs it again, then gathers it at the new pattern. The product must not change.
unsigned check_conversions(const Matmul& p, const Operands& operands, const Weight& weight,
                           const Device& device) {
  Matmul repacked = p;
  repacked.sharers = Divisor(1);
  const Weight packed = random_weight(repacked, p.dtype);
  const Buffer dense = allocate(p.dense_offset(p.matrices) * size_of(p.dtype));
  const auto run = [&](const Shape& shape, Conversion conversion, const Weight& w) {
    MUST(convert({shape, conversion, size_of(p.dtype), dense.get(), w.values.get(),
                  static_cast<uint16_t*>(w.meta.get())},
                 nullptr));
  };
  run(p, Conversion::kExpand, weight);
  unsigned wrong = 0;
  for (const Conversion conversion : {Conversion::kPack, Conversion::kGather}) {
    MUST(cudaMemset(packed.values.get(), 0xFF, p.values_offset(p.matrices) * size_of(p.dtype)));
    run(packed.in(repacked), conversion, packed);
    operands.spoil_results();
    MUST(matmul(repacked, choose_plan(repacked, device, false, 0), device, nullptr, nullptr));
    wrong += wrong_results(p);
  }
  return wrong;
}

// Runs a plan on a corrupt weight and then on a sound one. They use one scratch buffer, so the second run
// finds the flags and partial sums of the first.
unsigned check_plan(Matmul p, const Plan& plan, const Operands& operands, const Weight& weight,
                    const Weight& corrupt, Device device) {
  // These counts make teams of workers, and tiles that several of them share.
  if (plan.tail_split != 1) device.clusters[1] = 6, device.clusters[2] = 4;
  const int64_t bytes = scratch_bytes(p, plan, device);
  const Buffer scratch = bytes ? allocate(bytes) : nullptr;
  operands.clear_results();
  MUST(matmul(corrupt.in(p), plan, device, scratch.get(), nullptr));
  const unsigned misplaced = misplaced_nans(p, p.out.y, p.out.dtype, p.m);
  operands.spoil_results();
  MUST(matmul(weight.in(p), plan, device, scratch.get(), nullptr));
  return misplaced + wrong_results(p);
}

int main(int argc, char** argv) {
  Tally tally(argc, argv);
  const Device device = crowded_device();
  const struct {
    int matrices, sharers, m, k, n;
    int layers = 0, layer = 0;  // of a stack from which the one matrix is read
  } problems[] = {
      {1, 1, 1, 8, 8},
      {1, 1, 1, 16, 16},
      {1, 1, 7, 1032, 72},
      {1, 1, 17, 2128, 272},
      {4, 2, 33, 208, 144},
      {1, 1, 200, 144, 528},
      {1, 1, 130, 776, 520},
      {2, 1, 391, 1680, 304},
      {1, 1, 1, 1, 1},
      {3, 3, 5, 1027, 67},
      {2, 1, 140, 333, 131},
      {1, 1, 20, 130, 64},
      {1, 1, 35, 272, 144, 3, 1},
      {1, 1, 3, 50, 21, 2, 7},
  };
  using D = DType;
  const struct {
    D dtype, values_dtype;
    int group_size = 0;
  } dtypes[] = {{D::kBF16, D::kBF16},   {D::kF16, D::kF16},      {D::kF32, D::kF32},
                {D::kF64, D::kF64},     {D::kBF16, D::kI8},      {D::kF16, D::kI8},
                {D::kBF16, D::kF8},     {D::kF16, D::kF8},       {D::kI8, D::kI8},
                {D::kF8, D::kF8},       {D::kBF16, D::kI4, 128}, {D::kBF16, D::kI4, 96},
                {D::kF16, D::kI4, 32},  {D::kF16, D::kI4, 768},  {D::kBF16, D::kI8, 64},
                {D::kF16, D::kI8, 160}, {D::kBF16, D::kF8, 32},  {D::kF16, D::kF8, 128}};
  for (const auto& [matrices, sharers, m, k, n, layers, layer] : problems) {
    if (kEmulated && 1.0 * matrices * m * k * n > 2e7) continue;
    for (const auto& [dtype, values_dtype, group_size] : dtypes) {
      Matmul p = {{matrices, Divisor(sharers), k, n}, {}, m};
      const Buffer index = allocate(sizeof layer);
      MUST(cudaMemcpy(index.get(), &layer, sizeof layer, cudaMemcpyHostToDevice));
      if (layers) p.layer = static_cast<int32_t*>(index.get()), p.layers = layers;
      const Shape stack = {p.stored_matrices(), p.sharers, k, n};
      const Weight weight = random_weight(stack, values_dtype, /*corrupt=*/false, group_size),
                   corrupt = random_weight(stack, values_dtype, /*corrupt=*/true, group_size);
      for (const Kind& kind : kinds_of(dtype, values_dtype, m)) {
        const Operands operands(p, kind);
        if (!layers && !kind.bias && size_of(values_dtype) > 1 && (!kEmulated || tally.wants_next()))
          tally.record(check_conversions(weight.in(p), operands, weight, device),
                       "conversions of " + kind.describe());
        for (const Plan& plan : every_plan(weight.in(p), device)) {
          if (tally.wants_next())
            tally.record(check_plan(p, plan, operands, weight, corrupt, device),
                         describe(plan) + " on " + kind.describe());
        }
      }
    }
    tally.report(format("%d x [%d, %d] @ [%d, %d], of %d layers", matrices, m, k, k, n, layers));
  }
  return tally.status();
}
