"""The switches of each tool: settings that change how it works, but not its version.

This package is installed into a stage's environment as `_matrix_switches`, where `_startup` runs
in every Python process. So it supports Python 3.6, and imports nothing from outside this folder.
The driver imports it too, so a module imports its tool only inside functions.
"""

from . import iree, onnxruntime, tf2onnx, tflite, tvm, variables

TOOLS = {
    tool.name: tool
    for tool in (
        onnxruntime.TOOL,
        tf2onnx.TOOL,
        tflite.TOOL,
        tvm.TOOL,
        iree.TOOL,
        variables.TOOL,
    )
}
