// wgmma. Each warp computes its own 16 rows, at once; shared memory counts as in use until the
// wait.
//
// The rounding is Hopper's, as MMA-Sim (arXiv 2511.10909) describes it. The exact products and the
// accumulator are aligned to their largest exponent, where a product has the sum of its factors'.
// Each is cut off 25 bits below that, and their exact sum is rounded towards zero.
#include "formats.h"

namespace {

constexpr int ROWS = 16, MOST_COLUMNS = 256;
constexpr int DEPTH_BYTES = 32;       // of each row of A and column of B
constexpr int ZERO_EXPONENT = -1000;  // so low that a zero never sets the alignment
constexpr int LOWEST_ALIGNMENT = -133;

struct Bf16 {
  using Bits = u16;
  static constexpr int LOWEST_EXPONENT = -126, KEPT_BITS = 25, SUM_BITS = 23;
  static float value(u16 bits) { return from_bf16(bits); }
};

struct Fp16 : Bf16 {
  static constexpr int LOWEST_EXPONENT = -14;
  static float value(u16 bits) { return from_f16(bits); }
};

struct Tf32 : Bf16 {
  using Bits = u32;
  static float value(u32 bits) { return std::bit_cast<float>(bits & ~0x1FFFu); }
};

struct E4m3 {
  using Bits = u8;
  static constexpr int LOWEST_EXPONENT = -6, KEPT_BITS = 13, SUM_BITS = 13;
  static float value(u8 bits) { return from_e4m3(bits); }
};

template <class Format>
constexpr int DEPTH = DEPTH_BYTES / sizeof(typename Format::Bits);

double power_of_two(s64 exponent) { return std::bit_cast<double>((exponent + 1023) << 52); }

// A line of values, each also as significand · 2^exponent. Subnormals have the lowest exponent.
struct Line {
  float values[MOST_COLUMNS], significands[MOST_COLUMNS];
  int exponents[MOST_COLUMNS];

  // Returns whether all are finite.
  bool split(int count, int lowest_exponent) {
    int highest = 0;
    for (int i = 0; i < count; i++) {
      int exponent =
          std::max(int(std::bit_cast<u32>(values[i]) >> 23 & 255) - 127, lowest_exponent);
      significands[i] = values[i] * power_of_two(-exponent);
      exponents[i] = values[i] == 0 ? ZERO_EXPONENT : exponent;
      highest = std::max(highest, exponent);
    }
    return highest < 128;
  }
};

// Reads rows of A or columns of B through a matrix descriptor, into one line for each k.
template <class Format>
void read_matrix(Warp& warp, u64 descriptor, int first, int count, bool transposed, Line* lines) {
  using Bits = typename Format::Bits;
  constexpr int PER_CHUNK = CHUNK / sizeof(Bits);
  auto field = [&](int shift) { return u32(descriptor >> shift & 0x3FFF) * CHUNK; };
  u32 start = field(0), leading = field(16), stride = field(32);
  u32 span = std::array{16, 128, 64, 32}[descriptor >> 62];
  if (descriptor >> 49 & 7) fail(warp, "unknown form of an instruction");
  if (transposed && span == CHUNK) std::swap(leading, stride);
  for (int i = 0; i < count; i += transposed ? PER_CHUNK : 1) {
    for (int k = 0; k < DEPTH<Format>; k += transposed ? 1 : PER_CHUNK) {
      // Memory holds blocks of 8 rows of `span` bytes.
      u32 row = transposed ? k : first + i, along = (transposed ? first + i : k) * sizeof(Bits);
      u32 offset = row / 8 * stride + row % 8 * span + along / span * leading + along % span;
      u32 address = swizzled(start + offset, span);
      const Bits* chunk = reinterpret_cast<Bits*>(locate_shared(warp, address, CHUNK));
      note_async_read_issued(warp, address);
      warp.wgmma_reads.open.push_back(address);
      for (int j = 0; j < PER_CHUNK; j++)
        (transposed ? lines[k].values[i + j] : lines[k + j].values[i]) = Format::value(chunk[j]);
    }
  }
}

// Four registers hold A: the upper and the lower 8 rows, of the first and the second half of the
// depth.
template <class Format>
void read_registers(const Warp& warp, int position, Line* lines) {
  constexpr int BYTES = sizeof(typename Format::Bits), PER_REGISTER = 4 / BYTES;
  for (int i = 0; i < 4; i++)
    for (int lane = 0; lane < LANES; lane++)
      for (int j = 0; j < PER_REGISTER; j++) {
        int row = i % 2 * 8 + lane / 4, k = i / 2 * DEPTH<Format> / 2 + lane % 4 * PER_REGISTER + j;
        lines[k].values[row] = Format::value(warp.operand(position + i).low[lane] >> 8 * BYTES * j);
      }
}

// significand · 2^shift, cut to an integer.
int cut(float significand, int shift) {
  return significand * std::bit_cast<float>((std::max(shift, -32) + 127) << 23);
}

template <int FRACTION_BITS>
float towards_zero(double x) {
  float nearest = x;
  bool went_outwards = std::abs(double(nearest)) > std::abs(x) && std::abs(x) < 0x1p128;
  u32 bits = std::bit_cast<u32>(nearest) - went_outwards;
  return std::bit_cast<float>(bits >> (23 - FRACTION_BITS) << (23 - FRACTION_BITS)) + 0.0f;
}

// Adds one row of A times B to `c`.
template <class Format>
void accumulate(const Line* a, int row, const Line* b, int columns, bool finite, Line& c) {
  finite &= c.split(columns, -126);
  int units[MOST_COLUMNS],
      sums[MOST_COLUMNS];  // the exponent of the last bit kept, and sums in that unit
  for (int n = 0; n < columns; n++) {
    int largest = std::max(c.exponents[n], LOWEST_ALIGNMENT);
#pragma GCC unroll 32
    for (int k = 0; k < DEPTH<Format>; k++)
      largest = std::max(largest, a[k].exponents[row] + b[k].exponents[n]);
    units[n] = largest - Format::KEPT_BITS;
    sums[n] = 0;
  }
  for (int k = 0; k < DEPTH<Format>; k++) {
    float significand = a[k].significands[row];
    int exponent = a[k].exponents[row];
    for (int n = 0; n < columns; n++)
      sums[n] += cut(significand * b[k].significands[n], exponent + b[k].exponents[n] - units[n]);
  }
  float results[MOST_COLUMNS];
  for (int n = 0; n < columns; n++) {
    double sum = double(sums[n]) + cut(c.significands[n], c.exponents[n] - units[n]);
    results[n] = towards_zero<Format::SUM_BITS>(sum * power_of_two(units[n]));
  }
  for (int n = 0; n < columns && !finite; n++) {
    double sum = c.values[n];
    for (int k = 0; k < DEPTH<Format>; k++) sum += double(a[k].values[row]) * b[k].values[n];
    if (!std::isfinite(sum)) results[n] = sum;
  }
  std::copy_n(results, columns, c.values);
}

// wgmma {accumulators}, A, B, add to the accumulators, 1, 1, then for 16-bit types whether A
// (only if it is in shared memory) and B are transposed.
template <class Format>
void multiply(Warp& warp, int columns, bool a_in_registers) {
  static Line a[DEPTH<Format>], b[DEPTH<Format>];
  int a_at = columns / 2, b_at = a_at + (a_in_registers ? 4 : 1), last = warp.operand_count() - 1;
  if (warp.uniform<s32>(b_at + 2) != 1 || warp.uniform<s32>(b_at + 3) != 1)
    fail(warp, "unknown form of an instruction");
  bool may_transpose = sizeof(typename Format::Bits) == 2, adds = warp.uniform<u32>(b_at + 1) & 1;
  if (a_in_registers) {
    read_registers<Format>(warp, a_at, a);
  } else {
    bool transposed = may_transpose && warp.uniform<u32>(last - 1);
    read_matrix<Format>(warp, warp.uniform<u64>(a_at), warp.index % 4 * ROWS, ROWS, transposed, a);
  }
  read_matrix<Format>(warp, warp.uniform<u64>(b_at), 0, columns,
                      may_transpose && warp.uniform<u32>(last), b);
  bool finite = true;
  for (int k = 0; k < DEPTH<Format>; k++)
    finite &=
        a[k].split(ROWS, Format::LOWEST_EXPONENT) & b[k].split(columns, Format::LOWEST_EXPONENT);

  Register* accumulators[MOST_COLUMNS / 2];
  for (int i = 0; i < columns / 2; i++) accumulators[i] = &warp.operand(i);
  for (int row = 0; row < ROWS; row++) {
    auto holder = [&](int n) { return accumulators[n / 8 * 4 + row / 8 * 2 + n % 2]; };
    auto lane = [&](int n) { return row % 8 * 4 + n % 8 / 2; };
    Line c;
    for (int n = 0; n < columns; n++)
      c.values[n] = adds ? holder(n)->template get<float>(lane(n)) : 0;
    accumulate<Format>(a, row, b, columns, finite, c);
    for (int n = 0; n < columns; n++) holder(n)->set(lane(n), c.values[n]);
  }
  if (warp.index == 0 && goes_wrong(warp, WGMMA)) accumulators[0]->low[0] ^= 1 << 21;
}

// ptx.py adds .registers to the name where A is in registers.
template <class Format>
void define_multiply(const std::string& type) {
  for (int columns = 8; columns <= MOST_COLUMNS; columns *= 2) {
    std::string name = "wgmma.mma_async.sync.aligned.m64n" + std::to_string(columns) + "k" +
                       std::to_string(DEPTH<Format>) + ".f32" + type + type;
    define(name, [=](Warp& warp) { multiply<Format>(warp, columns, false); }, WARP_WIDE);
    define(
        name + ".registers", [=](Warp& warp) { multiply<Format>(warp, columns, true); }, WARP_WIDE);
  }
}

}  // namespace

void define_tensor_cores() {
  define_multiply<Bf16>(".bf16");
  define_multiply<Fp16>(".f16");
  define_multiply<Tf32>(".tf32");
  define_multiply<E4m3>(".e4m3");
  define("wgmma.fence.sync.aligned", [](Warp&) {}, WARP_WIDE);
  define(
      "wgmma.commit_group.sync.aligned", [](Warp& warp) { warp.wgmma_reads.commit(); }, WARP_WIDE);
  define(
      "wgmma.wait_group.sync.aligned",
      [](Warp& warp) {
        warp.wgmma_reads.wait(warp.uniform<u32>(0),
                              [&](u32 address) { note_async_read_finished(warp, address); });
      },
      WARP_WIDE);
}
