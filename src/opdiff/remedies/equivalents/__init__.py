"""Graphs that compute what a node does, by other operators. These modules import onnx."""
