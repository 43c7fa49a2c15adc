#include "graph/graph.h"

#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include "bindings.h"

void bind_graph(pybind11::module_& module) {
  using namespace castwise::graph;
  namespace py = pybind11;
  py::native_enum<Dtype>(module, "Dtype", "enum.Enum")
      .value("OTHER", Dtype::kOther)
      .value("BF16", Dtype::kBf16)
      .value("FP16", Dtype::kFp16)
      .value("FP32", Dtype::kFp32)
      .value("FP64", Dtype::kFp64)
      .finalize();
  py::native_enum<Kind>(module, "Kind", "enum.Enum")
      .value("INPUT", Kind::kInput)
      .value("WEIGHT", Kind::kWeight)
      .value("CAST", Kind::kCast)
      .value("VIEW", Kind::kView)
      .value("JOIN", Kind::kJoin)
      .value("OTHER", Kind::kOther)
      .value("OUTPUT", Kind::kOutput)
      .finalize();
  using Ids = std::vector<Id>;
  py::class_<Node>(module, "Node")
      .def(py::init<Kind, Dtype, int64_t, bool, Ids, int32_t, Ids, Ids>())
      .def_readonly("kind", &Node::kind)
      .def_readonly("dtype", &Node::dtype)
      .def_readonly("inputs", &Node::inputs)
      .def_readonly("origin", &Node::origin);
  module.def("optimize", optimize);
}
