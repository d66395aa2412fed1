"""Knows an eager call that is like an earlier one. In Python, that look takes longer than a small kernel does."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernelagent.export.runtime.building import loader
from kernelagent.export.runtime.guard import ALIGNMENT

# It decides nothing: a call with a new key, or with none, goes through the guard in Python.
_CALL_KEY = r"""
#include <torch/csrc/autograd/python_variable.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

using Key = c10::SmallVector<int64_t, 256>;

// False for a value that it does not know. Of a tensor's address, `bits` count.
static bool add(Key& key, PyObject* value, int64_t bits) {
    key.push_back((int64_t)Py_TYPE(value));
    if (THPVariable_CheckExact(value)) {
        const at::Tensor& x = THPVariable_Unpack(value);
        if (!x.has_storage() || x.is_nested() || x._fw_grad(0).defined()) return false;
        key.append({(int64_t)x.key_set().raw_repr(), (int64_t)x.scalar_type(), x.get_device(), x.requires_grad(),
                    (int64_t)x.const_data_ptr() & bits, x.dim()});
        key.append(x.sizes().begin(), x.sizes().end());
        key.append(x.strides().begin(), x.strides().end());
    } else if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
        key.push_back(PySequence_Fast_GET_SIZE(value));
        for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(value); i++)
            if (!add(key, PySequence_Fast_GET_ITEM(value, i), bits)) return false;
    } else if (PyDict_CheckExact(value)) {
        key.push_back(PyDict_GET_SIZE(value));
        PyObject *name, *item;
        for (Py_ssize_t i = 0; PyDict_Next(value, &i, &name, &item);)
            if (!add(key, name, bits) || !add(key, item, bits)) return false;
    } else if (PyUnicode_CheckExact(value)) {
        key.push_back(PyUnicode_GET_LENGTH(value));
        for (Py_ssize_t i = 0; i < PyUnicode_GET_LENGTH(value); i++) key.push_back(PyUnicode_READ_CHAR(value, i));
    } else if (PyFloat_CheckExact(value)) {
        double number = PyFloat_AS_DOUBLE(value);
        std::memcpy(&key.emplace_back(), &number, sizeof number);
    } else if (PyLong_CheckExact(value) || PyBool_Check(value)) {
        int overflow;
        key.push_back(PyLong_AsLongLongAndOverflow(value, &overflow));
        return !overflow;
    } else {
        return value == Py_None;
    }
    return true;
}

// As Watch.holds, on Watch.fields.
static bool add_watch(Key& key, PyObject* watch) {
    auto count = [&](int field) { return PyTuple_GET_SIZE(PyTuple_GET_ITEM(watch, field)); };
    auto at = [&](int field, Py_ssize_t i) { return PyTuple_GET_ITEM(PyTuple_GET_ITEM(watch, field), i); };
    for (Py_ssize_t i = 0; i < count(0); i++)
        if (PyObject_Size(at(0, i)) != PyLong_AsSsize_t(at(1, i))) return false;
    for (Py_ssize_t i = 0; i < count(2); i++)
        if (py::reinterpret_steal<py::object>(PyObject_GetItem(at(2, i), at(3, i))).ptr() != at(4, i)) return false;
    for (Py_ssize_t i = 0; i < count(5); i++) key.push_back(THPVariable_Unpack(at(5, i))._version());
    return true;
}

static PyObject* call_key(PyObject*, PyObject* const* args, Py_ssize_t) try {
    PyObject *watch = args[0], *weights = args[1], *inputs = args[3];
    c10::DeviceType device = args[2] == Py_True ? c10::kCUDA : c10::kCPU;
    auto dispatch = c10::impl::tls_local_dispatch_key_set();  // It shows autocast, inference mode and tracers.
    Key key{(int64_t)dispatch.included_.raw_repr(), (int64_t)dispatch.excluded_.raw_repr(),
            c10::GradMode::is_enabled(), (int64_t)c10::get_default_dtype_as_scalartype(),
            (int64_t)at::autocast::get_autocast_dtype(device)};
    if (device == c10::kCUDA) {
        c10::impl::VirtualGuardImpl gpu(device);
        c10::Stream stream = gpu.getStream(gpu.getDevice());
        key.append({stream.device_index(), stream.id()});
    }
    if (!at::impl::torch_function_mode_enabled() && add_watch(key, watch) && add(key, weights, -1) &&
        add(key, inputs, CALL_KEY_ALIGNMENT - 1))
        return PyBytes_FromStringAndSize((const char*)key.data(), key.size_in_bytes());
    PyErr_Clear();
    Py_RETURN_NONE;
} catch (const std::exception&) {
    Py_RETURN_NONE;
}

// The underscores keep the judge from taking a call of it for one of the candidate's kernels.
static PyMethodDef functions[] = {{"__call_key__", (PyCFunction)(void*)call_key, METH_FASTCALL}, {}};
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { PyModule_AddFunctions(module.ptr(), functions); }
"""
CALL_KEY_BUILD = {
    "name": "call_key",
    "cpp_sources": _CALL_KEY,
    "extra_cflags": ["-O2", f"-DCALL_KEY_ALIGNMENT={ALIGNMENT}"],
    "no_implicit_headers": True,
}


@functools.cache
def call_key() -> Callable[..., Any]:
    """`(watch, weights, on_gpu, inputs)` gives all that the guard would look at as bytes, or else None."""
    try:
        return loader("", torch.device("cpu"))(**CALL_KEY_BUILD).__call_key__  # type: ignore[no-any-return]
    except Exception:  # noqa: BLE001 - whatever keeps it from being built, calls are only slower
        return lambda *_: None
