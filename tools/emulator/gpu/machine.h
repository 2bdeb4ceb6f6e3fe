// The state of the emulated GPU, and what its parts ask of each other.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

constexpr int LANES = 32;
constexpr int MOST_WARPS = 16;
constexpr int MOST_MBARRIERS = 16;
constexpr int MOST_FAILED_WAITS = 100000;
constexpr u32 ALL_LANES = ~0u;
constexpr u32 CANONICAL_NAN = 0x7FFFFFFF;

// Memory is followed in aligned chunks of this many bytes, the most that one lane moves at once.
constexpr u32 CHUNK = 16;

// One register of a whole warp. The halves lie apart, so that 32-bit loops are vectorised.
struct alignas(64) Register {
  u32 low[LANES], high[LANES];

  template <class T>
  T get(int lane) const {
    if constexpr (sizeof(T) == 8)
      return std::bit_cast<T>(u64(high[lane]) << 32 | low[lane]);
    else if constexpr (std::is_same_v<T, float>)
      return std::bit_cast<T>(low[lane]);
    else
      return T(low[lane]);
  }

  template <class T>
  void set(int lane, T value) {
    if constexpr (sizeof(T) == 8) {
      low[lane] = std::bit_cast<u64>(value);
      high[lane] = std::bit_cast<u64>(value) >> 32;
    } else if constexpr (std::is_same_v<T, float>) {
      low[lane] = value != value ? CANONICAL_NAN : std::bit_cast<u32>(value);
    } else {
      low[lane] = value;
    }
  }

  void fill(u64 value) {
    for (int lane = 0; lane < LANES; lane++) set(lane, value);
  }
};

struct Warp;

enum Traits {
  PER_LANE = 0,
  WARP_WIDE = 1,  // all lanes must execute it together
  ATOMIC = 2,     // other blocks get a turn before and after it
};

struct Opcode {
  std::function<void(Warp&)> run;
  Traits traits;
};

// Adds an instruction to the set that the emulator knows. ptx.py says how names are normalised.
void define(const std::string& name, std::function<void(Warp&)> run, Traits traits = PER_LANE);
void define_arithmetic();
void define_memory();
void define_async_copies();
void define_tensor_cores();
void define_control();

struct Instruction {
  const Opcode* opcode;
  std::vector<int> operands;  // a register, or ~index for a constant; an address takes two
  int guard;                  // a predicate's register, or -1
  bool negated;
};

// The first registers of every warp. ptx.py lists them in the same order.
enum Special { TID, CTAID, NCTAID, SMID, NSMID };

struct Parameter {
  int bytes;
  bool is_pointer;
};

struct Program {
  int threads, registers, blocks_per_sm;
  int register_limit;  // with which each thread starts, if it may change that
  std::vector<Instruction> code;
  std::vector<Parameter> parameters;
  std::vector<Register> constants;  // the parameters come first
};

// For each warp of the grid, the time before which its accesses are known to have happened.
using VectorClock = std::vector<u32>;

// The same within a block: for each of its warps, and then for the TMAs of each mbarrier.
using BlockClock = std::array<u32, MOST_WARPS + MOST_MBARRIERS>;

// Bytes on their way to shared memory.
struct Transfer {
  u32 address, bytes;
  u8 data[CHUNK];
};

// A chunk that a TMA stores. `data.address` is in shared memory.
struct Store {
  u64 target;
  u32 issued;  // global_accesses() then
  Transfer data;
};

// Asynchronous operations, which are committed in groups and awaited oldest first.
template <class T>
struct Groups {
  std::vector<T> open;
  std::deque<std::vector<T>> committed;

  void commit() {
    committed.push_back(std::move(open));
    open.clear();
  }

  void wait(u32 left_in_flight, auto complete) {
    for (; committed.size() > left_in_flight; committed.pop_front())
      for (T& item : committed.front()) complete(item);
  }
};

struct Block;

struct Warp {
  enum State { READY, YIELDING, AT_BARRIER, EXITED };

  Block* block;
  Program* program;
  int index;  // in the block
  int id;     // in the grid
  State state = READY;
  Register* registers;

  int pc = 0;             // of the instruction that is executing, or that ran last
  u32 lanes = ALL_LANES;  // that execute it
  int next = 0;           // unless the lanes have diverged
  bool diverged = false;
  std::array<int, LANES> next_of_lane;
  u32 live = ALL_LANES;

  Groups<Transfer> copies;
  Groups<u32> wgmma_reads;  // addresses of chunks
  Groups<Store> stores;
  std::vector<Store> stores_read;  // that have left shared memory, and not yet arrived

  u32 barrier, barrier_warps;  // at which it waits
  bool barrier_is_aligned;     // all must wait at the same instruction
  int register_limit;
  bool has_arrived = false;  // at an mbarrier, in this turn
  u64 asleep_until = 0;      // in Block::turns

  u32 time = 1;
  BlockClock seen = {};
  VectorClock known;

  int operand_count() const { return program->code[pc].operands.size(); }

  Register& operand(int position) const {
    int slot = program->code[pc].operands[position];
    return slot < 0 ? program->constants[~slot] : registers[slot];
  }

  // An operand that is the same in all executing lanes.
  template <class T>
  T uniform(int position) const {
    return operand(position).get<T>(std::countr_zero(lanes));
  }

  // The operand [base + offset] that starts at this position. T is u32 for shared memory.
  template <class T>
  T address(int position, int lane) const {
    return operand(position).get<T>(lane) + operand(position + 1).get<T>(lane);
  }

  void each_lane(auto action) const {
    for (u32 rest = lanes; rest; rest &= rest - 1) action(std::countr_zero(rest));
  }
};

// A warp's latest accesses of one kind to a chunk.
struct Touch {
  u32 time;
  u16 bytes;
};

// What the race detector knows of a chunk of shared memory. The masks have a bit for each byte.
struct SharedChunk {
  std::array<Touch, MOST_WARPS> read, written;
  u32 mbarrier, landed;  // the place in a BlockClock of the last TMA into it, and its time
  int reader, writer;  // the last instructions
  u16 arriving;        // bytes that an asynchronous copy has yet to deliver
  u16 async_reads;     // wgmmas and TMA stores in flight
  u32 unfenced;        // Block::proxy_fences when it was last stored to, or 0
};

struct MBarrier {
  int count, pending;
  u32 slot;  // in a BlockClock
  int phase = 0;
  s64 expected_bytes = 0;
  std::vector<Transfer> incoming;
  BlockClock arrived = {}, completed = {};  // what its arrivals order, and those of past phases
};

struct Block {
  int sm;
  int later_sm;  // to which preemption moves it at its first atomic
  u64 clock;  // in instructions; the block that is furthest behind runs next
  std::vector<Warp> warps;
  std::vector<Register> registers;
  std::vector<u8> shared;
  std::map<u32, MBarrier> mbarriers;
  std::map<u32, u32> mbarrier_slots;
  int failed_waits;
  int spare_registers;  // for each lane of one warp
  u64 turns;

  u32 landings;  // of TMAs
  u32 proxy_fences;
  std::vector<SharedChunk> chunks;
};

// Ends the launch. `other` is a second instruction that has a part in it.
[[noreturn]] void fail(const Warp& warp, const char* what, int other = -1);

// Notes a race between the warp's instruction and an earlier one. The launch goes on.
void report(const Warp& warp, const char* what, int other);

// What a defect of the emulated hardware spoils. The kernels are told nothing.
enum Unit {
  WGMMA,   // a result's bit 21 is flipped, in the first warp
  LOAD,    // the first element of a TMA's box arrives in shared memory with the other sign
  STORE,   // so does an element of an stmatrix, in the first warp
  MEMORY,  // that element of a box changes its sign in global memory, once the TMA has read it
};
bool goes_wrong(const Warp& warp, Unit unit);

// scheduler.cpp
void run_grid(Program& program, u32 blocks, u32 shared_bytes);

// warps.cpp. Runs until the warp waits, exits, reaches an atomic or has done one. Returns whether
// it has done one.
bool run_warp(Warp& warp);

// memory.cpp. Each of these checks alignment, bounds and races.
enum Access { READ, WRITE, ATOMIC_ACCESS };
u64 tag_pointer(u64 address);
void forget_allocations();
u8* access_global(Warp& warp, u64 address, u32 bytes, Access access);
u8* locate_shared(Warp& warp, u32 address, u32 bytes);
const u8* read_shared(Warp& warp, u32 address, u32 bytes);
void write_shared(Warp& warp, u32 address, const void* data, u32 bytes);

// async_copies.cpp
void land_stores(Warp& warp);

// races.cpp
void begin_race_detection(int warps);
void note_global(Warp& warp, u64 address, u32 bytes, Access access);
u32 global_accesses();
void note_store_landed(Warp& warp, u64 address, u32 issued);
void note_synchronisation(Warp& warp, u64 address, bool acquire, bool release);
void note_barrier(const std::vector<Warp*>& warps);
void note_arrival(Warp& warp, MBarrier& mbarrier);
void note_phase_seen(Warp& warp, const MBarrier& mbarrier);
void note_shared_read(Warp& warp, u32 address, u32 bytes);
void note_shared_write(Warp& warp, u32 address, u32 bytes, bool changes);
void note_copy_issued(Warp& warp, const Transfer& transfer);
void note_copy_landed(Warp& warp, const Transfer& transfer, const MBarrier* mbarrier);
void note_async_read_issued(Warp& warp, u32 address);
void note_async_read_finished(Warp& warp, u32 address);

// Where a byte of shared memory lies when rows of `span` bytes are swizzled. 16 means not at all.
inline u32 swizzled(u32 address, u32 span) {
  return address ^ (address >> 7 & (span / CHUNK - 1)) << 4;
}
