// Loads, stores and atomics, and the bounds of memory.
//
// Global memory is the process's own. A pointer that is passed to a kernel gets its allocation's
// number in its top bits, which arithmetic keeps. So an access that strays from one tensor into
// another is out of bounds too.
#include <set>

#include "formats.h"

namespace {

using std::string;

constexpr int TAG_SHIFT = 56;

struct Allocation {
  u64 begin, end;
};

std::vector<Allocation> allocations;  // of the coming launch; the tag is the index plus one
std::set<u64> loose_words;            // that kernels find through addresses in memory

template <class T, int COUNT, bool SHARED>
void load(Warp& warp) {
  Register* targets[COUNT];
  for (int i = 0; i < COUNT; i++) targets[i] = &warp.operand(i);
  u64 last_address = ~u64(0);
  T values[COUNT] = {};
  warp.each_lane([&](int lane) {
    u64 address = SHARED ? warp.address<u32>(COUNT, lane) : warp.address<u64>(COUNT, lane);
    if (address != last_address) {
      const u8* source = SHARED ? read_shared(warp, address, sizeof values)
                                : access_global(warp, address, sizeof values, READ);
      std::memcpy(values, source, sizeof values);
      last_address = address;
    }
    for (int i = 0; i < COUNT; i++) targets[i]->template set<s64>(lane, values[i]);
  });
}

template <class T, int COUNT, bool SHARED>
void store(Warp& warp) {
  warp.each_lane([&](int lane) {
    T values[COUNT];
    for (int i = 0; i < COUNT; i++) values[i] = warp.operand(2 + i).get<T>(lane);
    if (SHARED) {
      write_shared(warp, warp.address<u32>(0, lane), values, sizeof values);
    } else {
      u8* target = access_global(warp, warp.address<u64>(0, lane), sizeof values, WRITE);
      std::memcpy(target, values, sizeof values);
    }
  });
}

template <class T, int COUNT = 1>
void define_loads_and_stores(const string& type) {
  string form = (COUNT > 1 ? ".v" + std::to_string(COUNT) : "") + type;
  define("ld.global" + form, load<T, COUNT, false>);
  define("ld.shared" + form, load<T, COUNT, true>);
  define("st.global" + form, store<T, COUNT, false>);
  define("st.shared" + form, store<T, COUNT, true>);
  if constexpr (COUNT < 4 && COUNT * sizeof(T) < CHUNK) define_loads_and_stores<T, 2 * COUNT>(type);
}

// `update` takes the old value, and a function that gives each of the instruction's sources.
template <class T, int COUNT = 1>
void define_atomic(const string& name, auto update) {
  for (string ordering : {".relaxed", ".acq_rel"}) {
    auto run = [=, orders = ordering == ".acq_rel"](Warp& warp, int results) {
      warp.each_lane([&](int lane) {
        u64 address = warp.address<u64>(results, lane);
        note_synchronisation(warp, address, orders, false);
        T* cells =
            reinterpret_cast<T*>(access_global(warp, address, COUNT * sizeof(T), ATOMIC_ACCESS));
        for (int i = 0; i < COUNT; i++) {
          auto source = [&](int n) {
            return warp.operand(results + 2 + i + n).template get<T>(lane);
          };
          T old = cells[i];
          cells[i] = update(old, source);
          if (results) warp.operand(i).set(lane, old);
        }
        note_synchronisation(warp, address, false, orders);
      });
    };
    define("atom.global" + ordering + name, [=](Warp& warp) { run(warp, COUNT); }, ATOMIC);
    define("red.global" + ordering + name, [=](Warp& warp) { run(warp, 0); }, ATOMIC);
  }
}

template <class T>
void define_integer_atomics(const string& bits) {
  define_atomic<T>(".add.u" + bits, [](T old, auto source) { return old + source(0); });
  define_atomic<T>(".or.b" + bits, [](T old, auto source) { return old | source(0); });
  define_atomic<T>(".exch.b" + bits, [](T, auto source) { return source(0); });
  define_atomic<T>(".cas.b" + bits,
                   [](T old, auto source) { return old == source(0) ? source(1) : old; });
  // Triton makes these of an addition of zero.
  for (string ordering : {".relaxed", ".acquire"})
    define(
        "ld.global" + ordering + ".b" + bits,
        [acquires = ordering == ".acquire"](Warp& warp) {
          warp.each_lane([&](int lane) {
            u64 address = warp.address<u64>(1, lane);
            note_synchronisation(warp, address, acquires, false);
            u8* cell = access_global(warp, address, sizeof(T), ATOMIC_ACCESS);
            warp.operand(0).set(lane, *reinterpret_cast<T*>(cell));
          });
        },
        ATOMIC);
}

// Each register is an 8 x 8 matrix of 16-bit elements, of which a lane holds two neighbours.
// Lane 8·matrix + row gives the address of that row.
void define_matrix_moves(int count, bool transposed) {
  auto element = [=](u16(&matrix)[8][8], int lane, int half) -> u16& {
    int row = lane / 4, column = lane % 4 * 2 + half;
    return transposed ? matrix[column][row] : matrix[row][column];
  };
  string form =
      ".sync.aligned.m8n8.x" + std::to_string(count) + (transposed ? ".trans" : "") + ".shared.b16";
  define(
      "ldmatrix" + form,
      [=](Warp& warp) {
        u16 matrices[4][8][8];
        for (int row = 0; row < 8 * count; row++)
          std::memcpy(matrices[row / 8][row % 8],
                      read_shared(warp, warp.address<u32>(count, row), CHUNK), CHUNK);
        for (int i = 0; i < count; i++)
          for (int lane = 0; lane < LANES; lane++)
            warp.operand(i).low[lane] =
                element(matrices[i], lane, 0) | u32(element(matrices[i], lane, 1)) << 16;
      },
      WARP_WIDE);
  define(
      "stmatrix" + form,
      [=](Warp& warp) {
        for (int i = 0; i < count; i++) {
          u16 matrix[8][8];
          for (int lane = 0; lane < LANES; lane++)
            for (int half : {0, 1})
              element(matrix, lane, half) = warp.operand(2 + i).low[lane] >> 16 * half;
          if (i == 0 && warp.index == 0 && goes_wrong(warp, STORE)) matrix[0][0] ^= 0x8000;
          for (int row = 0; row < 8; row++)
            write_shared(warp, warp.address<u32>(0, 8 * i + row), matrix[row], CHUNK);
        }
      },
      WARP_WIDE);
}

}  // namespace

extern "C" void emulator_allow(u64 begin, u64 end) { allocations.push_back({begin, end}); }

extern "C" void emulator_allow_loose_word(u64 address) { loose_words.insert(address); }

void forget_allocations() { allocations.clear(); }

u64 tag_pointer(u64 address) {
  u64 tag = 0;  // views of one tensor may start alike, and then the longest counts
  for (size_t i = 0; i < allocations.size(); i++)
    if (allocations[i].begin == address && (!tag || allocations[i].end > allocations[tag - 1].end))
      tag = i + 1;
  return tag << TAG_SHIFT | address;
}

u8* access_global(Warp& warp, u64 tagged, u32 bytes, Access access) {
  u64 tag = tagged >> TAG_SHIFT, address = tagged ^ tag << TAG_SHIFT;
  if (address % std::bit_ceil(bytes)) fail(warp, "misaligned access to global memory");
  bool inside = tag ? tag <= allocations.size() && allocations[tag - 1].begin <= address &&
                          address + bytes <= allocations[tag - 1].end
                    : loose_words.contains(address);
  if (!inside) fail(warp, "out-of-bounds access to global memory");
  note_global(warp, address, bytes, access);
  return reinterpret_cast<u8*>(address);
}

u8* locate_shared(Warp& warp, u32 address, u32 bytes) {
  if (address & (bytes - 1)) fail(warp, "misaligned access to shared memory");
  if (u64(address) + bytes > warp.block->shared.size())
    fail(warp, "out-of-bounds access to shared memory");
  return &warp.block->shared[address];
}

const u8* read_shared(Warp& warp, u32 address, u32 bytes) {
  const u8* source = locate_shared(warp, address, bytes);
  note_shared_read(warp, address, bytes);
  return source;
}

void write_shared(Warp& warp, u32 address, const void* data, u32 bytes) {
  u8* target = locate_shared(warp, address, bytes);
  note_shared_write(warp, address, bytes, std::memcmp(target, data, bytes) != 0);
  std::memcpy(target, data, bytes);
}

void define_memory() {
  define_loads_and_stores<u8>(".b8");
  define_loads_and_stores<u16>(".b16");
  define_loads_and_stores<u32>(".b32");
  define_loads_and_stores<u64>(".b64");
  define("ld.shared.s32", load<s32, 1, true>);

  define_integer_atomics<u32>("32");
  define_integer_atomics<u64>("64");
  auto add = [](float old, auto source) {
    return flush_subnormal(flush_subnormal(old) + flush_subnormal(source(0)));
  };
  define_atomic<float>(".add.f32", add);
  define_atomic<float, 2>(".add.v2.f32", add);
  define_atomic<float, 4>(".add.v4.f32", add);

  for (int count : {1, 2, 4})
    for (bool transposed : {false, true}) define_matrix_moves(count, transposed);
}
