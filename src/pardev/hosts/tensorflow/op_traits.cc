#include "pardev/hosts/tensorflow/op_traits.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/string_view.h"
#include "pardev/device_thread/status_macros.h"
#include "pardev/hosts/tensorflow/c_api.h"
#include "pardev/hosts/tensorflow/proto_message.h"

namespace pardev::internal::tf {
namespace {

using Role = OpTraits::Role;

constexpr std::pair<const char*, Role> kRoles[] = {
    {"_EagerConst", Role::kConstant},
    {"PardevPack", Role::kPack},
    {"PardevUnpack", Role::kUnpack},
    {"PardevDeviceIds", Role::kDeviceIds},
    {"PardevReplica", Role::kReplica},
    {"PardevCollective", Role::kCollective},
    // What TensorFlow's own parallel device calls them.
    {"TPUReplicatedInput", Role::kPack},
    {"TPUReplicatedOutput", Role::kUnpack},
    {"MergeV2Checkpoints", Role::kWritesFiles},
    {"Save", Role::kWritesFiles},
    {"SaveSlices", Role::kWritesFiles},
    {"SaveV2", Role::kWritesFiles},
    {"SummaryWriter", Role::kWritesFiles},
    {"WriteFile", Role::kWritesFiles},
};

// These take one resource, as their first input.
constexpr const char* kReaders[] = {
    "LookupTableExportV2", "LookupTableFindV2",  "LookupTableSizeV2",
    "ReadVariableOp",      "ResourceGather",     "ResourceGatherNd",
    "VariableShape",       "VarIsInitializedOp",
};

// Parts of the names of ops that may block.
constexpr const char* kBlockers[] = {
    "Accumulator", "Barrier", "Call",     "Case",    "Collective", "Dataset",
    "For",         "If",      "Iterator", "Mutex",   "PyFunc",     "Queue",
    "Reader",      "Recv",    "Stage",    "Unstage", "While",
};

bool IsReader(absl::string_view op) {
  return std::ranges::any_of(kReaders,
                             [op](const char* name) { return op == name; });
}

// For each argument, whether no node could write it.
std::vector<bool> ReadOnlyArguments(const ProtoMessage& function) {
  std::set<absl::string_view> written;
  for (const absl::string_view bytes : function.Strings(kFunctionDefNodes)) {
    const ProtoMessage node(bytes);
    if (IsReader(node.String(kNodeDefOp))) continue;
    // Calls, loops and branches list the inputs that their bodies only read.
    const std::vector<uint64_t> read =
        node.MapValue(kNodeDefAttributes, "_read_only_resource_inputs")
            .Child(kAttrValueList)
            .Integers(kAttrValueInteger);
    const std::vector<absl::string_view> inputs = node.Strings(kNodeDefInputs);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (std::ranges::find(read, i) == read.end()) written.insert(inputs[i]);
    }
  }
  std::vector<bool> read_only;
  for (const absl::string_view argument :
       function.Child(kFunctionDefSignature).Strings(kOpDefInputs)) {
    read_only.push_back(
        !written.contains(ProtoMessage(argument).String(kArgDefName)));
  }
  return read_only;
}

}  // namespace

absl::StatusOr<OpTraits> DescribeOp(TFE_Context* context, const char* name) {
  if (api.TFE_ContextHasFunction(context, name) != 0) {
    const CallStatus call;
    const Owned<Buffer> definition(api.TF_NewBuffer());
    api.TFE_ContextGetFunctionDef(context, name, definition.get(), call.get());
    PARDEV_RETURN_IF_ERROR(call.status());
    return OpTraits{
        .may_block = true,
        .read_only = ReadOnlyArguments(ProtoMessage(definition->view()))};
  }
  OpTraits traits = {.read_only = {IsReader(name)}};
  for (const auto& [op, role] : kRoles) {
    if (absl::string_view(op) == name) {
      traits.role = role;
      return traits;
    }
  }
  traits.may_block = std::ranges::any_of(kBlockers, [name](const char* part) {
    return absl::StrContains(name, part);
  });
  return traits;
}

}  // namespace pardev::internal::tf
