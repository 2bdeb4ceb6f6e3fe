// Runs a grid: puts blocks on SMs, and interleaves them in a seeded order.
//
// Each block has a clock, and the one that is furthest behind runs one of its warps. That alone
// keeps blocks nearly in step, where a race in the voting never shows. So a block is sometimes
// stalled after an atomic, for anything from a few instructions to several tiles. Likewise a warp
// may sleep after it arrives at an mbarrier, so that each role in a block is sometimes the slowest.
#include <memory>
#include <numeric>
#include <random>
#include <utility>

#include "machine.h"

namespace {

constexpr u32 ATOMICS_PER_STALL = 8;
constexpr u32 LONGEST_STALL_LOG2 = 18;
constexpr u32 ARRIVALS_PER_SLEEP = 4;
constexpr u32 LONGEST_SLEEP_LOG2 = 12;

std::mt19937_64 draw;
std::vector<int> free_sms;
int sm_ids;
std::deque<std::vector<int>> placements;  // for the next launches: two SMs for each block
std::vector<std::unique_ptr<Block>>
    spare_blocks;  // fresh memory for each would take most of the time

std::unique_ptr<Block> start_block(Program& program, u32 index, u32 blocks, u32 shared_bytes,
                                   int sm) {
  if (spare_blocks.empty()) spare_blocks.push_back(std::make_unique<Block>());
  std::unique_ptr<Block> block = std::move(spare_blocks.back());
  spare_blocks.pop_back();
  size_t warps = program.threads / LANES;
  block->sm = block->later_sm = sm;
  block->shared.assign(shared_bytes, 0xFF);  // NaN in every format
  block->chunks.assign(shared_bytes / CHUNK + 1, {});
  block->mbarriers.clear();
  block->mbarrier_slots.clear();
  block->failed_waits = block->spare_registers = block->turns = block->landings = 0;
  block->proxy_fences = 1;
  block->registers.resize(std::max(block->registers.size(), warps * program.registers));
  block->warps.clear();
  for (int i = 0; i < int(warps); i++) {
    Register* registers = &block->registers[i * program.registers];
    block->warps.push_back({.block = block.get(),
                            .program = &program,
                            .index = i,
                            .id = int(index * warps + i),
                            .registers = registers,
                            .register_limit = program.register_limit});
    for (int lane = 0; lane < LANES; lane++) registers[TID].low[lane] = i * LANES + lane;
    registers[CTAID].fill(index);
    registers[NCTAID].fill(blocks);
    registers[SMID].fill(sm);
    registers[NSMID].fill(sm_ids);
  }
  return block;
}

// Lets the warps at this warp's barrier pass, if it is the last of them.
void try_barrier(Warp& last) {
  std::vector<Warp*> waiting;
  for (Warp& warp : last.block->warps) {
    if (warp.state != Warp::AT_BARRIER || warp.barrier != last.barrier) continue;
    if (warp.barrier_warps != last.barrier_warps || (last.barrier_is_aligned && warp.pc != last.pc))
      fail(warp, "split barrier: the warps of a block wait at different places", last.pc);
    waiting.push_back(&warp);
  }
  if (waiting.size() < last.barrier_warps) return;
  for (Warp* warp : waiting) warp->state = Warp::READY;
  note_barrier(waiting);
}

// Gives one warp a turn. Returns false once the block has ended.
bool advance(Block& block) {
  std::array<Warp*, MOST_WARPS> ready;
  size_t count = 0;
  for (Warp& warp : block.warps)
    if (warp.state <= Warp::YIELDING) ready[count++] = &warp;
  if (count) {
    Warp& warp = *ready[draw() % count];
    if (++block.turns < warp.asleep_until) return true;
    warp.state = Warp::READY;
    bool did_atomic = run_warp(warp);
    if (did_atomic && std::exchange(block.sm, block.later_sm) != block.later_sm)
      for (Warp& each : block.warps) each.registers[SMID].fill(block.sm);
    if (did_atomic && draw() % ATOMICS_PER_STALL == 0)
      block.clock += u64(2) << draw() % LONGEST_STALL_LOG2;
    if (std::exchange(warp.has_arrived, false) && draw() % ARRIVALS_PER_SLEEP == 0)
      warp.asleep_until = block.turns + (u64(2) << draw() % LONGEST_SLEEP_LOG2);
    if (warp.state == Warp::AT_BARRIER) try_barrier(warp);
    return true;
  }
  for (Warp& warp : block.warps)
    if (warp.state != Warp::EXITED)
      fail(warp, "split barrier: the warps of a block wait at different places");
  return false;
}

// In place of the launch's own blocks, and one after another.
void run_placed(Program& program, const std::vector<int>& sms, u32 shared_bytes) {
  u32 blocks = sms.size() / 2;
  begin_race_detection(blocks * program.threads / LANES);
  for (u32 i = 0; i < blocks; i++) {
    std::unique_ptr<Block> block = start_block(program, i, blocks, shared_bytes, sms[2 * i]);
    block->later_sm = sms[2 * i + 1];
    while (advance(*block)) {
    }
    spare_blocks.push_back(std::move(block));
  }
}

}  // namespace

extern "C" void emulator_place(const int* sms, int count) {
  placements.emplace_back(sms, sms + count);
}

extern "C" void emulator_seed(u64 seed) { draw.seed(seed); }

extern "C" void emulator_set_sms(int ids, const int* free, int count) {
  sm_ids = ids;
  placements.clear();
  free_sms.assign(free, free + count);
}

void run_grid(Program& program, u32 blocks, u32 shared_bytes) {
  if (!placements.empty()) {
    std::vector<int> placed = std::move(placements.front());
    placements.pop_front();
    return run_placed(program, placed, shared_bytes);
  }
  begin_race_detection(blocks * program.threads / LANES);
  std::vector<int> sms = free_sms, load(sm_ids);
  for (size_t i = sms.size(); i > 1; i--) std::swap(sms[i - 1], sms[draw() % i]);
  std::vector<std::unique_ptr<Block>> resident;
  u64 now = 0;
  for (u32 started = 0; started < blocks || !resident.empty();) {
    while (started < blocks && resident.size() < sms.size() * program.blocks_per_sm) {
      int sm = *std::ranges::min_element(sms, {}, [&](int sm) { return load[sm]; });
      load[sm]++;
      resident.push_back(start_block(program, started++, blocks, shared_bytes, sm));
      resident.back()->clock = now + draw() % 256;
    }
    auto behind = std::ranges::min_element(resident, {}, [](auto& block) { return block->clock; });
    now = (*behind)->clock;
    if (!advance(**behind)) {
      load[(*behind)->sm]--;
      spare_blocks.push_back(std::move(*behind));
      resident.erase(behind);
    }
  }
}
