// Converts between Python and C++ as pybind11 and torch do. A type that is missing here makes the build a stock one.
#pragma once
#include <Python.h>

namespace kernelagent {

// torch exports its casters, but their header needs all of pybind11. Each is a struct of just its value.
bool load_tensor(at::Tensor*, PyObject*, bool) asm("_ZN8pybind116detail11type_casterIN2at6TensorEvE4loadENS_6handleEb");
bool load_scalar(at::Scalar*, PyObject*, bool) asm("_ZN8pybind116detail11type_casterIN3c106ScalarEvE4loadENS_6handleEb");
PyObject* wrap_tensor(const at::TensorBase&) asm("_Z16THPVariable_WrapRKN2at10TensorBaseE");

struct Reference {
  PyObject* object;
  ~Reference() { Py_XDECREF(object); }
};

inline bool no_error() {
  const bool failed = PyErr_Occurred();
  PyErr_Clear();
  return !failed;
}

inline PyObject* none() { Py_RETURN_NONE; }

// `load` fills `value`, or returns false with no Python error set. `cast` returns a new reference.
template <class T, class = void>
struct Caster;

template <>
struct Caster<at::Tensor> {
  at::Tensor value;
  bool load(PyObject* source) { return load_tensor(&value, source, true); }
  static PyObject* cast(const at::Tensor& tensor) { return wrap_tensor(tensor); }
};

template <>
struct Caster<at::Scalar> {
  at::Scalar value;
  bool load(PyObject* source) { return load_scalar(&value, source, true); }
};

template <>
struct Caster<bool> {
  bool value;
  bool load(PyObject* source) {
    const PyNumberMethods* number = Py_TYPE(source)->tp_as_number;
    if (!number || !number->nb_bool) return false;
    value = number->nb_bool(source) > 0;
    return no_error();
  }
  static PyObject* cast(bool value) { return PyBool_FromLong(value); }
};

template <class T>
struct Caster<T, std::enable_if_t<std::is_floating_point_v<T>>> {
  T value;
  bool load(PyObject* source) {
    value = PyFloat_AsDouble(source);
    return no_error();
  }
  static PyObject* cast(T value) { return PyFloat_FromDouble(value); }
};

template <class T>
struct Caster<T, std::enable_if_t<std::is_integral_v<T> && (sizeof(T) >= sizeof(int))>> {
  T value;
  bool load(PyObject* source) {
    if (PyFloat_Check(source) || !PyNumber_Check(source)) return false;
    const Reference whole{PyNumber_Long(source)};
    if (!no_error()) return false;
    if constexpr (std::is_signed_v<T>) return narrow(PyLong_AsLongLong(whole.object));
    else return narrow(PyLong_AsUnsignedLongLong(whole.object));
  }
  template <class Wide>
  bool narrow(Wide wide) {
    value = static_cast<T>(wide);
    return no_error() && static_cast<Wide>(value) == wide;
  }
  static PyObject* cast(T value) {
    return std::is_signed_v<T> ? PyLong_FromLongLong(value) : PyLong_FromUnsignedLongLong(value);
  }
};

template <>
struct Caster<std::string> {
  std::string value;
  bool load(PyObject* source) {
    if (!PyUnicode_Check(source) && !PyBytes_Check(source) && !PyByteArray_Check(source)) return false;
    const Reference bytes{PyUnicode_Check(source) ? PyUnicode_AsUTF8String(source) : PyBytes_FromObject(source)};
    if (!no_error()) return false;
    value.assign(PyBytes_AsString(bytes.object), PyBytes_Size(bytes.object));
    return true;
  }
  static PyObject* cast(const std::string& text) { return PyUnicode_DecodeUTF8(text.data(), text.size(), nullptr); }
};

template <class T>
struct Caster<std::optional<T>> {
  std::optional<T> value;
  Caster<T> inner;
  bool load(PyObject* source) {
    if (source == Py_None) return true;
    if (!inner.load(source)) return false;
    value = std::move(inner.value);
    return true;
  }
  static PyObject* cast(const std::optional<T>& value) { return value ? Caster<T>::cast(*value) : none(); }
};

inline bool is_list_like(PyObject* source) {
  if (PySequence_Check(source)) return !PyUnicode_Check(source) && !PyBytes_Check(source);
  for (const char* name : {"dict_keys", "dict_values", "dict_items", "map", "zip"})
    if (strcmp(Py_TYPE(source)->tp_name, name) == 0) return true;
  return PyGen_Check(source) || PyAnySet_Check(source);
}

template <class T>
struct Caster<std::vector<T>, std::enable_if_t<!std::is_same_v<T, at::IntArrayRef>>> {
  std::vector<T> value;
  bool load(PyObject* source) {
    if (!is_list_like(source)) return false;
    const Reference items{PySequence_Tuple(source)};
    if (!no_error()) return false;
    for (Py_ssize_t i = 0; i < PyTuple_Size(items.object); ++i) {
      Caster<T> item;
      if (!item.load(PyTuple_GetItem(items.object, i))) return false;
      value.push_back(std::move(item.value));
    }
    return true;
  }
  static PyObject* cast(const std::vector<T>& values) {
    Reference list{PyList_New(0)};
    for (size_t i = 0; list.object && i < values.size(); ++i) {
      const Reference item{Caster<T>::cast(values[i])};
      if (!item.object || PyList_Append(list.object, item.object) < 0) return nullptr;
    }
    return std::exchange(list.object, nullptr);
  }
};

// torch's caster again, which holds the view and then the numbers.
template <>
struct Caster<at::IntArrayRef> {
  at::IntArrayRef value;
  std::vector<int64_t> numbers;
  bool load(PyObject* source);
};
bool load_sizes(Caster<at::IntArrayRef>*, PyObject*, bool) asm(
    "_ZN8pybind116detail11type_casterIN3c108ArrayRefIlEEvE4loadENS_6handleEb");
inline bool Caster<at::IntArrayRef>::load(PyObject* source) { return load_sizes(this, source, true); }

// The arguments of a call, or the members of a tuple.
template <class... T>
struct Casters {
  bool load(PyObject* const*) { return true; }
  template <class Function, class... Done>
  decltype(auto) apply(Function function, Done&... done) { return function(done...); }
};

template <class First, class... Rest>
struct Casters<First, Rest...> {
  Caster<First> first;
  Casters<Rest...> rest;
  bool load(PyObject* const* sources) { return first.load(*sources) && rest.load(sources + 1); }
  template <class Function, class... Done>
  decltype(auto) apply(Function function, Done&... done) { return rest.apply(function, done..., first.value); }
};

template <class Tuple, class... T>
struct TupleCaster {
  Tuple value;
  Casters<T...> members;
  bool load(PyObject* source) {
    if (!PySequence_Check(source)) return false;
    const Reference items{PySequence_Tuple(source)};
    if (!no_error() || PyTuple_Size(items.object) != sizeof...(T)) return false;
    if (!members.load(PySequence_Fast_ITEMS(items.object))) return false;
    value = members.apply([](T&... loaded) { return Tuple(std::move(loaded)...); });
    return true;
  }
  static PyObject* cast(const Tuple& tuple) {
    const auto pack = [](auto... items) { return (items.object && ...) ? PyTuple_Pack(sizeof...(T), items.object...) : nullptr; };
    return std::apply([&](const T&... members) { return pack(Reference{Caster<T>::cast(members)}...); }, tuple);
  }
};

template <class... T>
struct Caster<std::tuple<T...>> : TupleCaster<std::tuple<T...>, T...> {};

template <class A, class B>
struct Caster<std::pair<A, B>> : TupleCaster<std::pair<A, B>, A, B> {};

}  // namespace kernelagent
