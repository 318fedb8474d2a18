// The signatures of pardev.Replica.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "python/src/core/collective.h"
#include "python/src/core/documented_class.h"
#include "python/src/core/errors.h"
#include "python/src/core/interpreter.h"
#include "python/src/core/replica.h"

namespace pardev::python {
namespace {

using nb::literals::operator""_a;
using Kind = Collective::Kind;
using Mode = PyReplica::Mode;

// Those that come both blocking, and with "start_" before their name.
void DefineInMode(DocumentedClass<PyReplica>& type, Mode mode) {
  using Op = std::string_view;
  const auto define = [&](absl::string_view name, auto function,
                          const auto&... extra) {
    const std::string full =
        absl::StrCat(mode == Mode::kStart ? "start_" : "", name);
    type.Method(full.c_str(), function, extra...);
  };
  const auto out = "out"_a = nb::none();
  const auto op = "op"_a = "sum";
  const auto root = "root"_a = 0;
  const auto reducing = [mode](Kind kind) {
    return [=](PyReplica& self, nb::handle x, Op op, nb::handle out) {
      return self.Collect(mode, {kind}, x, out, op);
    };
  };
  const auto rooted = [mode](Kind kind) {
    return [=](PyReplica& self, nb::handle x, int root, nb::handle out) {
      return self.Collect(mode, {.kind = kind, .root = root}, x, out);
    };
  };
  define("all_reduce", reducing(Kind::kAllReduce), "x"_a, op, nb::kw_only(),
         out);
  define("reduce_scatter", reducing(Kind::kReduceScatter), "x"_a, op,
         nb::kw_only(), out);
  define("broadcast", rooted(Kind::kBroadcast), "x"_a, root, nb::kw_only(),
         out);
  define("gather", rooted(Kind::kGather), "x"_a, root, nb::kw_only(), out);
  define("scatter", rooted(Kind::kScatter), "x"_a, root, nb::kw_only(), out);
  define(
      "reduce",
      [mode](PyReplica& self, nb::handle x, Op op, int root, nb::handle out) {
        return self.Collect(mode, {.kind = Kind::kReduce, .root = root}, x, out,
                            op);
      },
      "x"_a, op, root, nb::kw_only(), out);
  define(
      "all_gather",
      [mode](PyReplica& self, nb::handle x, nb::handle out) {
        return self.Collect(mode, {Kind::kAllGather}, x, out);
      },
      "x"_a, nb::kw_only(), out);
  define(
      "all_to_all",
      [mode](PyReplica& self, nb::handle x, nb::handle send_rows,
             nb::handle out) {
        return self.Collect(mode, {Kind::kAllToAll}, x, out, "sum", send_rows);
      },
      "x"_a, nb::kw_only(), "send_rows"_a = nb::none(), out);
  define(
      "all_reduce_many",
      [mode](PyReplica& self, nb::handle xs, Op op, nb::handle out) {
        return self.CollectMany(mode, {Kind::kAllReduce}, xs, out, op);
      },
      "xs"_a, op, nb::kw_only(), out);
  define(
      "broadcast_many",
      [mode](PyReplica& self, nb::handle xs, int root, nb::handle out) {
        return self.CollectMany(mode, {.kind = Kind::kBroadcast, .root = root},
                                xs, out);
      },
      "xs"_a, root, nb::kw_only(), out);
  define("barrier", [mode](PyReplica& self) { return self.Barrier(mode); });
}

void DefineObjectCalls(DocumentedClass<PyReplica>& type) {
  const auto rooted = [](Kind kind) {
    return [kind](PyReplica& self, nb::handle value, int root) {
      return self.CollectObjects({.kind = kind, .root = root}, value);
    };
  };
  const auto value = "value"_a.none();
  type.Method("broadcast_object", rooted(Kind::kBroadcast), value, "root"_a = 0)
      .Method("gather_object", rooted(Kind::kGather), value, "root"_a = 0)
      .Method(
          "all_gather_object",
          [](PyReplica& self, nb::handle value) {
            return self.CollectObjects({Kind::kAllGather}, value);
          },
          value);
}

void DefineTransfers(DocumentedClass<PyReplica>& type) {
  const auto out = "out"_a = nb::none();
  const auto shape = "shape"_a = nb::none();
  const auto dtype = "dtype"_a = nb::none();
  type.Method(
          "send_receive",
          [](PyReplica& self, nb::handle x, int to, int source,
             nb::handle out) {
            return self.Collect(
                Mode::kBlock,
                {.kind = Kind::kSendReceive, .to = to, .source = source}, x,
                out);
          },
          "x"_a, nb::kw_only(), "to"_a, "source"_a, out)
      .Method("send", &PyReplica::Send, "x"_a, "to"_a)
      .Method("receive", &PyReplica::Receive, "source"_a, shape, dtype,
              nb::kw_only(), out)
      .Method("start_send", &PyReplica::StartSend, "x"_a, "to"_a, nb::kw_only(),
              "tag"_a = 0)
      .Method("start_receive", &PyReplica::StartReceive,
              "source"_a = nb::none(), shape, dtype, nb::kw_only(), "tag"_a = 0,
              out);
}

}  // namespace

void DefineReplica(nb::module_& module) {
  DocumentedClass<PyReplica> type(module, "Replica", nb::is_final());
  type.Property("rank", &PyReplica::rank)
      .Property("local_rank", &PyReplica::local_rank)
      .Property("size", &PyReplica::size)
      .Property(
          "device",
          [](const PyReplica& self) { return ToStr(self.device().name()); })
      .Property("stop_requested", &PyReplica::stop_requested)
      .Method("__repr__",
              [](const PyReplica& self) {
                return ToStr(absl::StrCat("<pardev.Replica ", self.rank(),
                                          " of ", self.size(), " on ",
                                          self.device().name(), ">"));
              })
      .Method("local", &PyReplica::Local, "x"_a)
      .Method("execute", &PyReplica::Execute, "op"_a, "inputs"_a = nb::tuple(),
              "attributes"_a)
      .Method("split", &PyReplica::Split, "color"_a.none(), "key"_a = 0);
  DefineInMode(type, Mode::kBlock);
  DefineInMode(type, Mode::kStart);
  DefineObjectCalls(type);
  DefineTransfers(type);
}

}  // namespace pardev::python
