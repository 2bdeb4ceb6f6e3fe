// cp.async, TMA and mbarriers. A copy lands as late as it may: when it is awaited.
#include <utility>

#include "machine.h"

namespace {

constexpr u32 DESCRIPTOR_BYTES = 128;
constexpr u32 ELEMENT_BYTES = 2;
constexpr u32 FP16_TYPE = 6, BF16_TYPE = 10;

// A tensor map. Its layout is opaque to kernels, so this one is our own. Index 0 is the inner axis.
struct Descriptor {
  u64 address, stride;
  u32 box[2], size[2], element_stride[2];
  u32 rank, type, swizzle, interleave, fill;
};
static_assert(sizeof(Descriptor) <= DESCRIPTOR_BYTES);

void issue(Warp& warp, const Transfer& transfer, std::vector<Transfer>& pending) {
  std::memset(locate_shared(warp, transfer.address, transfer.bytes), 0xFF, transfer.bytes);
  note_copy_issued(warp, transfer);
  pending.push_back(transfer);
}

void land(Warp& warp, const Transfer& transfer, const MBarrier* mbarrier) {
  std::memcpy(&warp.block->shared[transfer.address], transfer.data, transfer.bytes);
  note_copy_landed(warp, transfer, mbarrier);
}

// cp.async [target], [source], bytes, bytes to read: the rest are zeros.
void copy(Warp& warp) {
  warp.each_lane([&](int lane) {
    Transfer transfer{warp.address<u32>(0, lane), warp.uniform<u32>(4), {}};
    if (u32 bytes = warp.operand(warp.operand_count() - 1).low[lane])
      std::memcpy(transfer.data, access_global(warp, warp.address<u64>(2, lane), bytes, READ),
                  bytes);
    issue(warp, transfer, warp.copies.open);
  });
}

MBarrier& mbarrier_at(Warp& warp, u32 address) {
  auto found = warp.block->mbarriers.find(address);
  if (found == warp.block->mbarriers.end())
    fail(warp, "use of an mbarrier that is not initialised");
  note_shared_read(warp, address, 8);
  return found->second;
}

void advance_phase(MBarrier& mbarrier) {
  if (mbarrier.pending == 0 && mbarrier.expected_bytes == 0) {
    mbarrier.phase ^= 1;
    mbarrier.pending = mbarrier.count;
    mbarrier.completed = mbarrier.arrived;
  }
}

void arrive(Warp& warp, int lane, u32 bytes) {
  MBarrier& mbarrier = mbarrier_at(warp, warp.address<u32>(1, lane));
  if (--mbarrier.pending < 0) fail(warp, "too many arrive at an mbarrier");
  mbarrier.expected_bytes += bytes;
  note_arrival(warp, mbarrier);
  advance_phase(mbarrier);
}

// Its bytes are opaque too. Changing them lets the race detector see the write.
void overwrite_mbarrier(Warp& warp, u32 address) {
  u64 bits = ~*reinterpret_cast<u64*>(locate_shared(warp, address, 8));
  write_shared(warp, address, &bits, 8);
}

// mbarrier.try_wait.parity done, [mbarrier], parity
void try_wait(Warp& warp) {
  MBarrier& mbarrier = mbarrier_at(warp, warp.address<u32>(1, std::countr_zero(warp.lanes)));
  int awaited = warp.uniform<u32>(3) & 1;
  if (mbarrier.phase == awaited) {
    mbarrier.arrived[mbarrier.slot] = ++warp.block->landings;
    for (const Transfer& transfer : mbarrier.incoming) {
      land(warp, transfer, &mbarrier);
      mbarrier.expected_bytes -= transfer.bytes;
    }
    mbarrier.incoming.clear();
    advance_phase(mbarrier);
  }
  bool done = mbarrier.phase != awaited;
  if (done) note_phase_seen(warp, mbarrier);
  warp.each_lane([&](int lane) { warp.operand(0).low[lane] = done; });
  warp.block->failed_waits = done ? 0 : warp.block->failed_waits + 1;
  if (warp.block->failed_waits > MOST_FAILED_WAITS) fail(warp, "a wait on an mbarrier never ends");
  if (!done) warp.state = Warp::YIELDING;
}

void define_mbarriers() {
  define("mbarrier.init.shared.b64", [](Warp& warp) {
    warp.each_lane([&](int lane) {
      u32 address = warp.address<u32>(0, lane);
      int count = warp.operand(2).low[lane];
      overwrite_mbarrier(warp, address);
      auto& slots = warp.block->mbarrier_slots;
      u32 slot = slots.try_emplace(address, MOST_WARPS + slots.size()).first->second;
      if (slots.size() > MOST_MBARRIERS) fail(warp, "the emulator has no room for an mbarrier");
      if (!warp.block->mbarriers.try_emplace(address, MBarrier{count, count, slot}).second)
        fail(warp, "an mbarrier is initialised twice");
    });
  });
  define("mbarrier.inval.shared.b64", [](Warp& warp) {
    warp.each_lane([&](int lane) {
      u32 address = warp.address<u32>(0, lane);
      if (!mbarrier_at(warp, address).incoming.empty())
        fail(warp, "an mbarrier is dropped with a TMA in flight");
      overwrite_mbarrier(warp, address);
      warp.block->mbarriers.erase(address);
    });
  });
  define("mbarrier.arrive.expect_tx.shared.b64", [](Warp& warp) {
    warp.each_lane([&](int lane) { arrive(warp, lane, warp.operand(3).low[lane]); });
  });
  define("mbarrier.arrive.shared.b64", [](Warp& warp) {
    if (warp.operand_count() != 3) fail(warp, "unknown form of an instruction");
    warp.each_lane([&](int lane) { arrive(warp, lane, 0); });
    warp.has_arrived = true;
    warp.state = Warp::YIELDING;
  });
  define("mbarrier.try_wait.parity.shared.b64", try_wait);
}

// tensormap.replace [descriptor], axis, value; a field that has no axes omits that operand.
void define_field(const std::string& name, const char* type, auto field) {
  define("tensormap.replace.tile." + name + ".shared.b1024" + type, [=](Warp& warp) {
    warp.each_lane([&](int lane) {
      u8* place = locate_shared(warp, warp.address<u32>(0, lane), DESCRIPTOR_BYTES);
      u32 axis = warp.operand_count() == 4 ? warp.operand(2).low[lane] : 0;
      if (axis > 1) fail(warp, "unknown form of an instruction");
      auto& cell = field(*reinterpret_cast<Descriptor*>(place), axis);
      cell = warp.operand(warp.operand_count() - 1).get<u64>(lane);
    });
  });
}

void define_descriptors() {
  define_field("global_address", ".b64", [](Descriptor& d, u32) -> u64& { return d.address; });
  define_field("global_stride", ".b64", [](Descriptor& d, u32) -> u64& { return d.stride; });
  define_field("box_dim", ".b32", [](Descriptor& d, u32 axis) -> u32& { return d.box[axis]; });
  define_field("global_dim", ".b32", [](Descriptor& d, u32 axis) -> u32& { return d.size[axis]; });
  define_field("element_stride", ".b32",
               [](Descriptor& d, u32 axis) -> u32& { return d.element_stride[axis]; });
  define_field("rank", ".b32", [](Descriptor& d, u32) -> u32& { return d.rank; });
  define_field("elemtype", ".b32", [](Descriptor& d, u32) -> u32& { return d.type; });
  define_field("swizzle_mode", ".b32", [](Descriptor& d, u32) -> u32& { return d.swizzle; });
  define_field("interleave_layout", ".b32",
               [](Descriptor& d, u32) -> u32& { return d.interleave; });
  define_field("fill_mode", ".b32", [](Descriptor& d, u32) -> u32& { return d.fill; });
  define(
      "tensormap.cp_fenceproxy.global.shared.tensormap::generic.release.sync.aligned",
      [](Warp& warp) {
        u64 target = warp.address<u64>(0, 0);
        u32 source = warp.address<u32>(2, 0);
        if (target % 64 || source % DESCRIPTOR_BYTES)
          fail(warp, "illegal TMA: the descriptor is misaligned");
        for (u32 at = 0; at < DESCRIPTOR_BYTES; at += CHUNK)
          std::memcpy(access_global(warp, target + at, CHUNK, WRITE),
                      read_shared(warp, source + at, CHUNK), CHUNK);
      },
      WARP_WIDE);
}

// The limits of cuTensorMapEncodeTiled and of the instruction. Returns the one that is broken.
const char* broken_limit(const Descriptor& d, u32 target, s64 left) {
  u32 row_bytes = d.box[0] * ELEMENT_BYTES, span = CHUNK << d.swizzle;
  if (d.rank != 1 || (d.type != FP16_TYPE && d.type != BF16_TYPE) || d.interleave || d.fill ||
      d.swizzle > 3 || d.element_stride[0] != 1 || d.element_stride[1] != 1)
    return "unknown form of a TMA: only dense 16-bit matrices are emulated";
  if (d.address % CHUNK || left * ELEMENT_BYTES % CHUNK)
    return "illegal TMA: the source is misaligned";
  if (d.stride % CHUNK || d.stride >> 40)
    return "illegal TMA: the stride is misaligned or too large";
  if (!d.size[0] || !d.size[1]) return "illegal TMA: the matrix is empty";
  if (d.box[0] > 256 || d.box[1] > 256 || row_bytes % CHUNK || (d.swizzle && row_bytes != span))
    return "illegal TMA: the box has a size that is not allowed";
  if (target % (8 * span)) return "illegal TMA: the target is misaligned";
  return nullptr;
}

// Visits each chunk of a box: its place in shared and in global memory, and the bytes of it that
// lie inside the matrix. The operands [descriptor, {left, top}] start at `first`.
void each_chunk(Warp& warp, int lane, int first, u32 shared, auto visit) {
  u8 bytes[DESCRIPTOR_BYTES];
  for (u32 at = 0; at < DESCRIPTOR_BYTES; at += CHUNK)
    std::memcpy(bytes + at,
                access_global(warp, warp.operand(first).get<u64>(lane) + at, CHUNK, READ), CHUNK);
  Descriptor d;
  std::memcpy(&d, bytes, sizeof d);
  s64 left = warp.operand(first + 1).get<s32>(lane), top = warp.operand(first + 2).get<s32>(lane);
  if (const char* limit = broken_limit(d, shared, left)) fail(warp, limit);
  for (s64 row = top; row < top + d.box[1]; row++) {
    for (s64 column = left; column < left + d.box[0];
         column += CHUNK / ELEMENT_BYTES, shared += CHUNK) {
      bool inside = 0 <= row && row < d.size[1] && 0 <= column && column < d.size[0];
      visit(swizzled(shared, CHUNK << d.swizzle),
            d.address + row * d.stride + column * ELEMENT_BYTES,
            inside ? u32(std::min<s64>(CHUNK, (d.size[0] - column) * ELEMENT_BYTES)) : 0);
    }
  }
}

// cp.async.bulk.tensor.2d [target], [descriptor, {left, top}], [mbarrier]. Overhang is read as
// zeros.
void load_box(Warp& warp, int lane) {
  MBarrier& mbarrier = mbarrier_at(warp, warp.address<u32>(5, lane));
  bool in_copy = goes_wrong(warp, LOAD), in_memory = goes_wrong(warp, MEMORY);
  each_chunk(warp, lane, 2, warp.address<u32>(0, lane), [&](u32 shared, u64 global, u32 inside) {
    Transfer transfer{shared, CHUNK, {}};
    if (inside) std::memcpy(transfer.data, access_global(warp, global, inside, READ), inside);
    if (std::exchange(in_copy, false)) transfer.data[1] ^= 0x80;
    if (std::exchange(in_memory, false) && inside) access_global(warp, global, 2, READ)[1] ^= 0x80;
    issue(warp, transfer, mbarrier.incoming);
  });
}

// cp.async.bulk.tensor.2d [descriptor, {left, top}], [source]. Overhang is dropped, but a chunk
// that is partly inside is written whole.
void store_box(Warp& warp, int lane) {
  each_chunk(warp, lane, 0, warp.address<u32>(3, lane), [&](u32 shared, u64 global, u32 inside) {
    locate_shared(warp, shared, CHUNK);
    note_async_read_issued(warp, shared);
    warp.stores.open.push_back({global, global_accesses(), {shared, inside ? CHUNK : 0, {}}});
  });
}

void read_stores(Warp& warp) {
  warp.stores.wait(warp.uniform<u32>(0), [&](Store& store) {
    std::memcpy(store.data.data, &warp.block->shared[store.data.address], CHUNK);
    note_async_read_finished(warp, store.data.address);
    if (store.data.bytes) warp.stores_read.push_back(store);
  });
}

}  // namespace

void land_stores(Warp& warp) {
  for (const Store& store : warp.stores_read) {
    u8* target = access_global(warp, store.target, CHUNK, WRITE);
    note_store_landed(warp, reinterpret_cast<u64>(target), store.issued);
    std::memcpy(target, store.data.data, CHUNK);
  }
  warp.stores_read.clear();
}

void define_async_copies() {
  define("cp.async.shared.global", copy);
  define("cp.async.commit_group", [](Warp& warp) { warp.copies.commit(); }, WARP_WIDE);
  define(
      "cp.async.wait_group",
      [](Warp& warp) {
        warp.copies.wait(warp.uniform<u32>(0),
                         [&](const Transfer& transfer) { land(warp, transfer, nullptr); });
      },
      WARP_WIDE);

  define_mbarriers();
  define_descriptors();
  define("cp.async.bulk.tensor.2d.shared.global.mbarrier::complete_tx::bytes",
         [](Warp& warp) { warp.each_lane([&](int lane) { load_box(warp, lane); }); });
  define("fence.proxy.async.shared", [](Warp& warp) { warp.block->proxy_fences++; });
  define("cp.async.bulk.tensor.2d.global.shared.bulk_group",
         [](Warp& warp) { warp.each_lane([&](int lane) { store_box(warp, lane); }); });
  define("cp.async.bulk.commit_group", [](Warp& warp) { warp.stores.commit(); });
  define("cp.async.bulk.wait_group.read", read_stores);
  define("cp.async.bulk.wait_group", [](Warp& warp) {
    read_stores(warp);
    land_stores(warp);
  });
  // A descriptor, and a store that has been awaited, are seen at once here.
  for (const char* name : {"fence.proxy.tensormap::generic.acquire", "fence.proxy.async.global"})
    define(name, [](Warp&) {});
}
