#include "hosts/tensorflow/op_traits.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/string_view.h"
#include "hosts/tensorflow/c_api.h"
#include "hosts/tensorflow/custom_ops.h"
#include "hosts/tensorflow/proto_message.h"
#include "pardev/device_thread/status_macros.h"

namespace pardev::internal::tf {
namespace {

using Role = OpTraits::Role;

constexpr std::pair<const char*, Role> kRoles[] = {
    {"_EagerConst", Role::kConstant},
    {"Shape", Role::kShape},
    {"Reshape", Role::kReshape},
    {"Sum", Role::kSum},
    {"PardevPack", Role::kPack},
    {"PardevUnpack", Role::kUnpack},
    {"PardevDeviceIds", Role::kDeviceIds},
    {"PardevReplica", Role::kReplica},
    {kCollectiveOp, Role::kCollective},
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

// The serialized FunctionDef, or null if `name` is no function.
absl::StatusOr<Owned<Buffer>> DefinitionOf(TFE_Context* context,
                                           const char* name) {
  if (api.TFE_ContextHasFunction(context, name) == 0) return nullptr;
  const CallStatus call;
  Owned<Buffer> definition(api.TF_NewBuffer());
  api.TFE_ContextGetFunctionDef(context, name, definition.get(), call.get());
  PARDEV_RETURN_IF_ERROR(call.status());
  return definition;
}

// The node's op, and the functions in its attributes.
std::vector<absl::string_view> CalleesOf(const ProtoMessage& node) {
  std::vector<absl::string_view> names = {node.String(kNodeDefOp)};
  for (const absl::string_view entry : node.Strings(kNodeDefAttributes)) {
    const ProtoMessage value = ProtoMessage(entry).Child(kMapEntryValue);
    for (const auto& functions :
         {value.Strings(kAttrValueFunction),
          value.Child(kAttrValueList).Strings(kListValueFunctions)}) {
      for (const absl::string_view function : functions) {
        names.push_back(ProtoMessage(function).String(kNameAttrListName));
      }
    }
  }
  return names;
}

absl::StatusOr<bool> ReachesCollective(TFE_Context* context, const char* name) {
  std::set<std::string> seen = {name};
  std::vector<std::string> unread = {name};
  while (!unread.empty() && !seen.contains(kCollectiveOp)) {
    PARDEV_ASSIGN_OR_RETURN(const Owned<Buffer> definition,
                            DefinitionOf(context, unread.back().c_str()));
    unread.pop_back();
    if (definition == nullptr) continue;
    for (const absl::string_view node :
         ProtoMessage(definition->view()).Strings(kFunctionDefNodes)) {
      for (const absl::string_view callee : CalleesOf(ProtoMessage(node))) {
        if (seen.emplace(callee).second) unread.emplace_back(callee);
      }
    }
  }
  return seen.contains(kCollectiveOp);
}

}  // namespace

absl::StatusOr<OpTraits> DescribeOp(TFE_Context* context, const char* name) {
  OpTraits traits;
  PARDEV_ASSIGN_OR_RETURN(traits.has_collective,
                          ReachesCollective(context, name));
  PARDEV_ASSIGN_OR_RETURN(const Owned<Buffer> definition,
                          DefinitionOf(context, name));
  if (definition != nullptr) {
    traits.may_block = true;
    traits.read_only = ReadOnlyArguments(ProtoMessage(definition->view()));
    return traits;
  }
  traits.read_only = {IsReader(name)};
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
