// Instructions that touch only registers.
#include <utility>

#include "formats.h"

namespace {

using std::string;

template <class Result>
void write_back(const Warp& warp, const Register& result) {
  Register& target = warp.operand(0);
  if (warp.lanes == ALL_LANES) {
    std::memcpy(&target, &result, sizeof(Result) == 8 ? sizeof result : sizeof result.low);
  } else {
    using Bits = std::conditional_t<sizeof(Result) == 8, u64, u32>;
    warp.each_lane([&](int lane) { target.set(lane, result.get<Bits>(lane)); });
  }
}

// Operand 0 gets `formula` of the operands that follow, in each lane.
template <class Result, class... Sources>
void apply(const Warp& warp, auto formula) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    const Register* sources[] = {&warp.operand(I + 1)...};
    Register result;
    for (int lane = 0; lane < LANES; lane++)
      result.set<Result>(lane, formula(sources[I]->template get<Sources>(lane)...));
    write_back<Result>(warp, result);
  }(std::index_sequence_for<Sources...>());
}

template <class Result, class... Sources>
void lanewise(const string& name, auto formula) {
  define(name, [=](Warp& warp) {
    if (warp.operand_count() != 1 + sizeof...(Sources))
      fail(warp, "unknown form of an instruction");
    apply<Result, Sources...>(warp, formula);
  });
}

constexpr auto same = [](auto x) { return x; };

// mov also packs two halves, `mov d, {a, b}`, and unpacks them, `mov {a, b}, s`. ptx.py renames
// those.
template <class Whole, class Half>
void define_packing(const string& type) {
  constexpr int SHIFT = 8 * sizeof(Half);
  lanewise<Whole, Half, Half>("pack" + type,
                              [](Whole low, Whole high) { return high << SHIFT | low; });
  define("unpack" + type, [](Warp& warp) {
    if (warp.operand_count() != 3) fail(warp, "unknown form of an instruction");
    warp.each_lane([&](int lane) {
      Whole whole = warp.operand(2).get<Whole>(lane);
      warp.operand(0).set<Half>(lane, whole);
      warp.operand(1).set<Half>(lane, whole >> SHIFT);
    });
  });
}

template <class T>
void define_bitwise(const string& type) {
  lanewise<T, T, T>("and" + type, std::bit_and());
  lanewise<T, T, T>("or" + type, std::bit_or());
  lanewise<T, T, T>("xor" + type, std::bit_xor());
  lanewise<T, T>("not" + type, std::bit_not());
  lanewise<T, T, u32>("shl" + type, [](T x, u32 n) { return n < 8 * sizeof x ? T(x << n) : T(0); });
  lanewise<u32, T, T>("setp.eq" + type, std::equal_to());
  lanewise<u32, T, T>("setp.ne" + type, std::not_equal_to());
}

template <class T>
void define_moves(std::initializer_list<string> types) {
  for (const string& type : types) {
    lanewise<T, T>("mov" + type, same);
    lanewise<T, T, T, u32>("selp" + type, [](T x, T y, u32 first) { return first ? x : y; });
  }
}

template <class T>
void define_integer(const string& type) {
  static constexpr u32 BITS = 8 * sizeof(T);
  lanewise<T, T, T>("add" + type, std::plus());
  lanewise<T, T, T>("sub" + type, std::minus());
  lanewise<T, T>("neg" + type, std::negate());
  lanewise<T, T, T>("mul.lo" + type, std::multiplies());
  lanewise<T, T, T, T>("mad.lo" + type, [](T x, T y, T z) { return x * y + z; });
  // Idle lanes are computed too, so no divisor may trap.
  lanewise<T, T, T>("div" + type, [](T x, T y) { return y ? T(__int128(x) / y) : T(-1); });
  lanewise<T, T, T>("rem" + type, [](T x, T y) { return y ? T(__int128(x) % y) : T(-1); });
  lanewise<T, T, T>("min" + type, [](T x, T y) { return x < y ? x : y; });
  lanewise<T, T, T>("max" + type, [](T x, T y) { return x > y ? x : y; });
  lanewise<T, T, u32>("shr" + type, [](T x, u32 n) { return n < BITS ? T(x >> n) : T(-(x < 0)); });
  lanewise<T, T, u8, u8>("bfe" + type, [](T x, u32 first, u32 length) {
    u32 spare = BITS - std::clamp(length, 1u, BITS);
    return length ? T(T(x >> std::min(first, BITS - 1) << spare) >> spare) : T(0);
  });
  lanewise<u32, T, T>("setp.lt" + type, std::less());
  lanewise<u32, T, T>("setp.le" + type, std::less_equal());
  lanewise<u32, T, T>("setp.gt" + type, std::greater());
  lanewise<u32, T, T>("setp.ge" + type, std::greater_equal());
  lanewise<float, T>("cvt.rn.f32" + type, same);
  // These fill the whole register, which may be wider than their type.
  lanewise<s64, T>("ld.param" + type, same);
  lanewise<s64, T>("cvt.u16" + type, [](T x) { return u16(x); });
  lanewise<s64, T>("cvt.u32" + type, [](T x) { return u32(x); });
  lanewise<s64, T>("cvt.s32" + type, [](T x) { return s32(x); });
  lanewise<s64, T>("cvt.u64" + type, same);
  lanewise<s64, T>("cvt.s64" + type, same);
}

template <class T, class Wide>
void define_widening(const string& type) {
  lanewise<Wide, T, T>("mul.wide" + type, [](Wide x, Wide y) { return x * y; });
  lanewise<Wide, T, T, Wide>("mad.wide" + type, [](Wide x, Wide y, Wide z) { return x * y + z; });
  lanewise<T, T, T>("mul.hi" + type, [](Wide x, Wide y) { return x * y >> 8 * sizeof(T); });
}

void define_bit_fields() {
  lanewise<u32, u32, u32, u32>("prmt.b32", [](u64 low, u64 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
      u32 selector = selectors >> 4 * i;
      s8 byte = (high << 32 | low) >> 8 * (selector & 7);
      result |= u32(u8(selector & 8 ? byte >> 7 : byte)) << 8 * i;
    }
    return result;
  });
  lanewise<u32, u32, u32, u8, u8>("bfi.b32", [](u64 field, u32 base, u32 first, u32 length) {
    first = std::min(first, 32u);
    u64 mask = ((u64(1) << std::min(length, 32u)) - 1) << first;
    return (base & ~mask) | (field << first & mask);
  });
  lanewise<u32, u32, u32, u32>("shf.l.wrap.b32", [](u64 low, u64 high, u32 n) {
    return (high << 32 | low) << (n & 31) >> 32;
  });
}

// A comparison is the set of relations for which it holds.
enum Relation { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

u32 holds(int relations, float x, float y) {
  return (relations & (x < y ? LESS : x == y ? EQUAL : x > y ? GREATER : UNORDERED)) != 0;
}

template <float (*WIDEN)(u16)>
void define_half_comparison(const string& name, int relations) {
  lanewise<u32, u16, u16>(name, [=](u16 x, u16 y) { return holds(relations, WIDEN(x), WIDEN(y)); });
  define(name + "x2", [=](Warp& warp) {
    warp.each_lane([&](int lane) {
      u32 x = warp.operand(2).low[lane], y = warp.operand(3).low[lane];
      warp.operand(0).low[lane] = holds(relations, WIDEN(x), WIDEN(y));
      warp.operand(1).low[lane] = holds(relations, WIDEN(x >> 16), WIDEN(y >> 16));
    });
  });
}

void define_float_comparisons() {
  std::map<string, int> comparisons = {
      {"lt", LESS},    {"le", LESS | EQUAL},    {"eq", EQUAL},
      {"gt", GREATER}, {"ge", GREATER | EQUAL}, {"ne", LESS | GREATER},
  };
  for (auto [name, relations] : std::map(comparisons))
    comparisons[name + "u"] = relations | UNORDERED;
  comparisons["nan"] = UNORDERED;
  comparisons["num"] = LESS | EQUAL | GREATER;
  for (auto [name, relations] : comparisons) {
    lanewise<u32, float, float>("setp." + name + ".f32", [relations = relations](float x, float y) {
      return holds(relations, x, y);
    });
    define_half_comparison<from_f16>("setp." + name + ".f16", relations);
    define_half_comparison<from_bf16>("setp." + name + ".bf16", relations);
  }
}

template <class T>
void define_float(const string& type) {
  for (string rounding : {"", ".rn"}) {
    lanewise<T, T, T>("add" + rounding + type, std::plus());
    lanewise<T, T, T>("sub" + rounding + type, std::minus());
    lanewise<T, T, T>("mul" + rounding + type, std::multiplies());
  }
  lanewise<T, T, T>("div.rn" + type, std::divides());
  lanewise<T, T, T, T>("fma.rn" + type, [](T x, T y, T z) { return std::fma(x, y, z); });
}

// The approximate instructions are rounded correctly here, and so are better than a GPU's.
void define_fp32_functions() {
  std::map<string, double (*)(double)> functions = {
      {"sqrt", std::sqrt}, {"rsqrt", [](double x) { return 1 / std::sqrt(x); }},
      {"ex2", std::exp2},  {"rcp", [](double x) { return 1 / x; }},
      {"lg2", std::log2},  {"sin", std::sin},
      {"cos", std::cos},   {"tanh", std::tanh},
  };
  for (auto [name, function] : functions) lanewise<float, float>(name + ".approx.f32", function);
  lanewise<float, float>("sqrt.approx.ftz.f32",
                         [](float x) { return std::sqrt(flush_subnormal(x)); });
  lanewise<float, float, float>("div.full.f32", std::divides());
  lanewise<float, float, float>("div.approx.f32",
                                [](float x, float y) { return x * flush_subnormal(1 / y); });
  lanewise<u32, u32>("abs.f32", [](u32 bits) { return bits & 0x7FFFFFFF; });
  lanewise<u32, u32>("neg.f32", [](u32 bits) { return bits ^ 0x80000000; });
  lanewise<float, float, float>("min.f32",
                                [](float x, float y) { return x < y || y != y ? x : y; });
  lanewise<float, float, float>("max.f32",
                                [](float x, float y) { return x > y || y != y ? x : y; });
  lanewise<float, float, float>("max.NaN.f32",
                                [](float x, float y) { return x > y || x != x ? x : y; });
}

template <float (*WIDEN)(u16), u16 (*NARROW)(float)>
void define_half_conversions(const string& type) {
  lanewise<float, u16>("cvt.f32" + type, [](u16 x) { return WIDEN(x); });
  lanewise<u16, float>("cvt.rn" + type + ".f32", [](float x) { return NARROW(x); });
  lanewise<u32, float, float>("cvt.rn" + type + "x2.f32", [](float high, float low) {
    return u32(NARROW(high)) << 16 | NARROW(low);
  });
}

// The third source holds the segment mask and the clamp, as the PTX manual gives them.
void define_shuffle(const string& mode, auto source_of) {
  define(
      "shfl.sync." + mode + ".b32",
      [=, upwards = mode == "up"](Warp& warp) {
        if (warp.operand_count() != 5) fail(warp, "unknown form of an instruction");
        Register result;
        const Register &values = warp.operand(1), &selectors = warp.operand(2);
        int clamp = warp.uniform<u32>(3) & 31, segment = warp.uniform<u32>(3) >> 8 & 31;
        for (int lane = 0; lane < LANES; lane++) {
          int source = source_of(lane, int(selectors.low[lane] & 31), segment);
          int bound = (lane & segment) | (clamp & ~segment);
          result.low[lane] =
              values.low[(upwards ? source >= bound : source <= bound) ? source : lane];
        }
        write_back<u32>(warp, result);
      },
      WARP_WIDE);
}

template <class T>
void define_reduction(const string& name, auto combine) {
  define(
      "redux.sync." + name,
      [=](Warp& warp) {
        T total = warp.operand(1).get<T>(0);
        for (int lane = 1; lane < LANES; lane++)
          total = combine(total, warp.operand(1).get<T>(lane));
        warp.operand(0).fill(u32(total));
      },
      WARP_WIDE);
}

void define_across_lanes() {
  define_shuffle("up", [](int lane, int by, int) { return lane - by; });
  define_shuffle("bfly", [](int lane, int by, int) { return lane ^ by; });
  define_shuffle("idx",
                 [](int lane, int at, int segment) { return (lane & segment) | (at & ~segment); });
  define_reduction<s32>("add.s32", std::plus());
  define_reduction<s32>("max.s32", [](s32 x, s32 y) { return std::max(x, y); });
  define(
      "elect.sync",
      [](Warp& warp) {
        warp.operand(0).fill(0);
        for (int lane = 0; lane < LANES; lane++) warp.operand(1).low[lane] = lane == 0;
      },
      WARP_WIDE);
}

}  // namespace

void define_arithmetic() {
  define_moves<u16>({".b16", ".u16"});
  define_moves<u32>({".b32", ".u32", ".f32"});
  define_moves<u64>({".b64", ".u64", ".f64"});
  lanewise<u64, u32>("ld.param.b32", same);
  lanewise<u64, u64>("ld.param.b64", same);
  lanewise<u64, u64>("cvta.global.u64", same);
  define_packing<u32, u16>(".b32");
  define_packing<u64, u32>(".b64");

  lanewise<u32, u32>("mov.pred", [](u32 x) { return x & 1; });
  lanewise<u32, u32>("not.pred", [](u32 x) { return ~x & 1; });
  lanewise<u32, u32, u32>("and.pred", [](u32 x, u32 y) { return x & y & 1; });
  lanewise<u32, u32, u32>("or.pred", [](u32 x, u32 y) { return (x | y) & 1; });
  lanewise<u32, u32, u32>("xor.pred", [](u32 x, u32 y) { return (x ^ y) & 1; });

  define_bitwise<u16>(".b16");
  define_bitwise<u32>(".b32");
  define_bitwise<u64>(".b64");
  define_bit_fields();
  define_integer<s16>(".s16");
  define_integer<u16>(".u16");
  define_integer<s32>(".s32");
  define_integer<u32>(".u32");
  define_integer<s64>(".s64");
  define_integer<u64>(".u64");
  lanewise<s32, s32, s32>("min.relu.s32", [](s32 x, s32 y) { return std::max(std::min(x, y), 0); });
  define_widening<u16, u32>(".u16");
  define_widening<s32, s64>(".s32");
  define_widening<u32, u64>(".u32");
  lanewise<u64, u64, u64>("mul.hi.u64", [](unsigned __int128 x, u64 y) { return x * y >> 64; });

  define_float<float>(".f32");
  define_float<double>(".f64");
  define_fp32_functions();
  define_float_comparisons();
  define_half_conversions<from_f16, to_f16>(".f16");
  define_half_conversions<from_bf16, to_bf16>(".bf16");
  lanewise<u16, float, float>("cvt.rn.satfinite.e4m3x2.f32", [](float high, float low) {
    return to_e4m3(high) << 8 | to_e4m3(low);
  });

  define_across_lanes();
}
