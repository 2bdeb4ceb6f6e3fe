// Runs one warp: predicates, branches, and lanes that diverge.
#include "machine.h"

namespace {

// Lanes that have diverged run in the order of the code, and meet again at the latest at a
// warp-wide instruction. Sets `next`, and returns the lanes that are there.
u32 choose_lanes(Warp& warp) {
  auto rank = [&](int pc) {
    return std::pair(warp.program->code[pc].opcode->traits == WARP_WIDE, pc);
  };
  warp.lanes = warp.live;
  warp.next = warp.next_of_lane[std::countr_zero(warp.live)];
  warp.each_lane([&](int lane) {
    warp.next = std::min(rank(warp.next), rank(warp.next_of_lane[lane])).second;
  });
  u32 chosen = 0;
  warp.each_lane([&](int lane) {
    if (warp.next_of_lane[lane] != warp.next) return;
    chosen |= 1u << lane;
    warp.next_of_lane[lane]++;
  });
  warp.diverged = chosen != warp.live;
  return chosen;
}

u32 lanes_where(const Register& predicate) {
  u32 lanes = 0;
  for (int lane = 0; lane < LANES; lane++) lanes |= (predicate.low[lane] & 1) << lane;
  return lanes;
}

// Operand `position` is the index of an instruction.
void jump(Warp& warp, int position) {
  int target = warp.uniform<u32>(position);
  if (warp.lanes == warp.live) {
    warp.next = target;
    return;
  }
  if (!warp.diverged) warp.next_of_lane.fill(warp.next);
  warp.diverged = true;
  warp.each_lane([&](int lane) { warp.next_of_lane[lane] = target; });
}

// bar.sync barrier, threads. Without a number of threads, it is for the whole block.
void wait_at_barrier(Warp& warp, bool aligned) {
  warp.barrier = warp.uniform<u32>(0);
  warp.barrier_warps =
      warp.operand_count() == 2 ? warp.uniform<u32>(1) / LANES : warp.block->warps.size();
  warp.barrier_is_aligned = aligned;
  warp.state = Warp::AT_BARRIER;
}

// setmaxnreg count. A warp that wants more waits until others of its block have given them up.
void set_register_limit(Warp& warp, bool increases) {
  Block& block = *warp.block;
  int more = warp.uniform<s32>(0) - warp.register_limit;
  if (!warp.register_limit || (increases ? more < 0 : more > 0))
    fail(warp, "setmaxnreg has no .maxnreg, or goes the wrong way");
  if (more <= block.spare_registers) {
    block.spare_registers -= more;
    warp.register_limit += more;
  } else {
    if (++block.failed_waits > MOST_FAILED_WAITS) fail(warp, "a wait for registers never ends");
    warp.next = warp.pc;
    warp.state = Warp::YIELDING;
  }
}

}  // namespace

bool run_warp(Warp& warp) {
  for (bool first = true;; first = false) {
    if (!first && !warp.diverged && warp.program->code[warp.next].opcode->traits == ATOMIC)
      return false;
    u32 lanes = warp.diverged ? choose_lanes(warp) : warp.live;
    const Instruction& instruction = warp.program->code[warp.pc = warp.next++];
    warp.block->clock++;
    if (instruction.guard >= 0)
      lanes &=
          lanes_where(warp.registers[instruction.guard]) ^ (instruction.negated ? ALL_LANES : 0);
    if (!lanes) continue;
    warp.lanes = lanes;
    Traits traits = instruction.opcode->traits;
    if (traits == WARP_WIDE && lanes != ALL_LANES)
      fail(warp, "split barrier: only some lanes of a warp arrive");
    instruction.opcode->run(warp);
    if (traits == ATOMIC || warp.state != Warp::READY) return traits == ATOMIC;
  }
}

void define_control() {
  define("bra", [](Warp& warp) { jump(warp, 0); });
  // ptx.py puts the table of targets after the index.
  define(
      "brx.idx",
      [](Warp& warp) {
        u32 index = warp.uniform<u32>(0);
        if (index + 1 >= u32(warp.operand_count())) fail(warp, "out-of-bounds index of a branch");
        jump(warp, 1 + index);
      },
      WARP_WIDE);
  define("ret", [](Warp& warp) {
    warp.live &= ~warp.lanes;
    if (warp.live) return;
    if (!warp.stores.open.empty() || !warp.stores.committed.empty())
      fail(warp, "a block ends while a TMA reads its shared memory");
    land_stores(warp);
    warp.state = Warp::EXITED;
  });
  define("griddepcontrol.wait", [](Warp&) {});  // launches never overlap here
  define("bar.warp.sync", [](Warp&) {}, WARP_WIDE);
  for (bool first : {true, false}) {
    define(
        first ? "bar.sync" : "barrier.sync", [=](Warp& warp) { wait_at_barrier(warp, first); },
        WARP_WIDE);
    define(
        std::string("setmaxnreg.") + (first ? "inc" : "dec") + ".sync.aligned.u32",
        [=](Warp& warp) { set_register_limit(warp, first); }, WARP_WIDE);
  }
}
