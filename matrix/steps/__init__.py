"""The built-in stages: `uses = "tflite-run"` is the module `tflite_run`.

A step is copied into the stage's working folder with the modules of this package that it
imports, and run there by a Python as old as 3.6. So it imports nothing of matrix. The driver
imports it too, to read its `STEP`, so a tool under test is imported only inside functions.
"""
