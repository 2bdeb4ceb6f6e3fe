// The way in from Python: loading a program, launching it, and what went wrong.
#include <set>
#include <tuple>
#include <unordered_map>

#include "machine.h"

namespace {

struct Stopped {};

std::unordered_map<std::string, Opcode> opcodes;
std::set<std::tuple<std::string, int, int>> problems;  // what, and the two instructions

struct {
  int unit = -1;
  std::set<int> sms;
  u64 after, times, uses;
} defect;

}  // namespace

void define(const std::string& name, std::function<void(Warp&)> run, Traits traits) {
  opcodes[name] = {std::move(run), traits};
}

void report(const Warp& warp, const char* what, int other) {
  problems.emplace(what, warp.pc, other);
}

void fail(const Warp& warp, const char* what, int other) {
  report(warp, what, other);
  throw Stopped();
}

bool goes_wrong(const Warp& warp, Unit unit) {
  if (unit != defect.unit || !defect.sms.contains(warp.block->sm)) return false;
  return defect.uses++ - defect.after < defect.times;
}

extern "C" {

void emulator_set_defect(int unit, const int* sms, int count, u64 after, u64 times) {
  defect = {unit, {sms, sms + count}, after, times, 0};
}

Program* emulator_new_program(int threads, int registers, int blocks_per_sm, int register_limit) {
  if (opcodes.empty())
    for (auto part : {define_arithmetic, define_memory, define_async_copies, define_tensor_cores,
                      define_control})
      part();
  if (threads > MOST_WARPS * LANES) return nullptr;
  return new Program{threads, registers, blocks_per_sm, register_limit};
}

void emulator_add_constant(Program* program, u64 value) {
  program->constants.emplace_back().fill(value);
}

void emulator_add_parameter(Program* program, int bytes, bool is_pointer) {
  program->parameters.push_back({bytes, is_pointer});
  emulator_add_constant(program, 0);
}

// Returns whether the instruction is known.
bool emulator_add_instruction(Program* program, const char* name, const int* operands, int count,
                              int guard, bool negated) {
  auto found = opcodes.find(name);
  if (found == opcodes.end()) return false;
  program->code.push_back({&found->second, {operands, operands + count}, guard, negated});
  return true;
}

// Takes what cuLaunchKernelEx was given.
void emulator_launch(Program* program, u32 blocks, u32 threads, u32 shared_bytes,
                     void** parameters) {
  for (size_t i = 0; i < program->parameters.size(); i++) {
    const Parameter& parameter = program->parameters[i];
    u64 value = 0;
    std::memcpy(&value, parameters[i], parameter.bytes);
    program->constants[i].fill(parameter.is_pointer ? tag_pointer(value) : value);
  }
  try {
    if (int(threads) == program->threads)
      run_grid(*program, blocks, shared_bytes);
    else
      problems.emplace("the launch has the wrong number of threads", 0, -1);
  } catch (Stopped) {
  }
  forget_allocations();
}

// A line for each problem since the last call, with tabs between its three parts.
const char* emulator_take_problems() {
  static std::string text;
  text.clear();
  for (auto& [what, pc, other] : problems)
    text += what + "\t" + std::to_string(pc) + "\t" + std::to_string(other) + "\n";
  problems.clear();
  return text.c_str();
}
}
