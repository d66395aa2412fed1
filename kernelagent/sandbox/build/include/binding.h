// Exports C++ functions to Python as torch::wrap_pybind_function does, in a fraction of its compile time.
#pragma once
#include "conversions.h"

namespace torch {
void translate_exception_to_python(const std::exception_ptr&);
}

namespace kernelagent {

inline PyObject* refuse(const char* name, const char* parameters, PyObject* const* arguments, Py_ssize_t count) {
  std::string given;
  for (Py_ssize_t i = 0; i < count; ++i) given.append(i ? ", " : "").append(Py_TYPE(arguments[i])->tp_name);
  const char* list = strchr(parameters, '{');
  return PyErr_Format(PyExc_TypeError, "%s(): incompatible function arguments. It takes (%s) and was given (%s)", name,
                      std::string(list + 1, strrchr(parameters, '}')).c_str(), given.c_str());
}

inline PyObject* raise_current() {
  try {
    torch::translate_exception_to_python(std::current_exception());
  } catch (...) {
    PyErr_SetString(PyExc_RuntimeError, "Caught an unknown exception!");
  }
  return nullptr;
}

template <class... T>
const char* spelled() {
  return strchr(__PRETTY_FUNCTION__, '{') ? __PRETTY_FUNCTION__ : "{...}";
}

template <class Signature>
struct Exported;

template <class Result, class... Parameters>
struct Exported<Result(Parameters...)> {
  template <Result (*function)(Parameters...)>
  static PyObject* call(const char* name, PyObject* const* arguments, Py_ssize_t count) {
    try {
      Casters<std::decay_t<Parameters>...> casters;
      if (count != sizeof...(Parameters) || !casters.load(arguments))
        return refuse(name, spelled<Parameters...>(), arguments, count);
      const auto forward = [](std::decay_t<Parameters>&... values) -> Result {
        return function(static_cast<Parameters&&>(values)...);
      };
      if constexpr (std::is_void_v<Result>) return casters.apply(forward), none();
      else return Caster<std::decay_t<Result>>::cast(casters.apply(forward));
    } catch (...) {
      return raise_current();
    }
  }
};

using FastCall = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);

inline PyMethodDef method(const char* name, FastCall call, const char* docstring) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)), METH_FASTCALL, docstring};
}

}  // namespace kernelagent
