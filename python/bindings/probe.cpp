#include "probe/probe.h"

#include <pybind11/functional.h>
#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include "bindings.h"
#include "probe/search.h"

namespace py = pybind11;
using namespace castwise::probe;
using namespace py::literals;

namespace {

py::dict as_dict(const Op& op) {
  return py::dict("op"_a = op.name, "module"_a = op.module, "source"_a = op.source,
                  "backward_of"_a = op.backward_of, "input_dtypes"_a = op.input_dtypes,
                  "output_dtypes"_a = op.output_dtypes, "rule"_a = op.rule, "casts"_a = op.casts,
                  "cast_bytes"_a = op.cast_bytes, "multiply_adds"_a = op.multiply_adds,
                  "peak"_a = op.peak, "fp32_peak"_a = op.fp32_peak, "fp32_rms"_a = op.fp32_rms,
                  "overflows"_a = op.overflows, "underflow"_a = op.underflow,
                  "added_error"_a = op.added_error, "inherited_error"_a = op.inherited_error,
                  "error"_a = op.error, "is_low"_a = op.is_low, "lacks_rule"_a = op.lacks_rule);
}

py::dict as_dict(const Module& module) {
  return py::dict("name"_a = module.name, "parent"_a = module.parent, "ops"_a = module.ops,
                  "input_dtypes"_a = module.input_dtypes, "output_dtypes"_a = module.output_dtypes,
                  "casts"_a = module.casts, "cast_bytes"_a = module.cast_bytes,
                  "peak"_a = module.peak, "fp32_peak"_a = module.fp32_peak,
                  "fp32_rms"_a = module.fp32_rms, "overflows"_a = module.overflows,
                  "underflow"_a = module.underflow, "added_error"_a = module.added_error,
                  "error"_a = module.error, "is_low"_a = module.is_low,
                  "is_leaf"_a = module.is_leaf);
}

py::dict as_dict(const Finding& finding) {
  return py::dict("kind"_a = finding.kind, "op"_a = finding.op, "amplifier"_a = finding.amplifier);
}

py::dict report_of(const Probe& probe) {
  const auto as_list = [](const auto& items) {
    py::list list;
    for (const auto& item : items) list.append(as_dict(item));
    return list;
  };
  const Report report = probe.report();
  return py::dict("ops"_a = as_list(report.ops), "modules"_a = as_list(report.modules),
                  "findings"_a = as_list(report.findings), "low_share"_a = report.low_share,
                  "underflow"_a = report.underflow, "loss_scale"_a = report.loss_scale,
                  "suspects"_a = report.suspects);
}

}  // namespace

void bind_probe(py::module_& module) {
  py::native_enum<Run>(module, "Run", "enum.Enum")
      .value("FP32", Run::kFp32)
      .value("AUTOCAST", Run::kAutocast)
      .value("UNMEASURED", Run::kUnmeasured)
      .finalize();
  py::class_<Probe>(module, "Probe")
      .def(py::init<std::function<std::string()>>())
      .def("start", &Probe::start)
      .def("stop", &Probe::stop)
      .def("undo", &Probe::undo)
      .def("enter_module", &Probe::enter_module)
      .def("leave_module", &Probe::leave_module)
      .def("report", report_of);
  module.def("minimal_subset", minimal_subset);
}
