"""Real faults, over conda-forge's own builds."""

import pytest

from tests.diagnosis.test_real_switches import BATCH_NORM, BUILD

pytestmark = pytest.mark.slow
SOLVE = """
    import numpy as np
    assert np.allclose(np.linalg.solve([[1e-310, 0], [1e-311, 1]], [1e-310, 1]), 1)
"""


def test_a_step_on_condas_onnxruntime_meets_the_fault_of_its_fusion(real):
    real.write("model.py", BUILD.format(text=BATCH_NORM))
    real.write(
        "job.toml",
        """
        python = "3.9"
        axes."conda:onnxruntime" = ["1.16.0", "1.19.2"]
        stages = [
          { name = "export", uses = "onnx", with.model = "model.py", packages = ["conda:onnx"] },
          { name = "infer", uses = "onnxruntime" },
        ]
        """,
    )
    result = real("run", "job.toml")
    assert result.boundaries == [("break", "conda:onnxruntime", "1.16.3", "1.17.0")]
    assert "MatMulBnFusion" in result.findings[0]["message"]
    (switch,) = real("workaround", 1).workarounds[0]["switches"]
    assert switch["value"] == "MatMul_BatchNormalization_Fusion"


def test_two_environment_ymls_give_libopenblas_as_the_cause(real):
    real.write("solve.py", SOLVE)
    for name, version in (("works.yml", "0.3.28"), ("broken.yml", "0.3.21")):
        real.write(name, f"dependencies: [python=3.11, numpy=1.26.4, libopenblas={version}]")
    result = real(
        "bisect", "--good", "works.yml", "--bad", "broken.yml", "--", "python", "solve.py"
    )
    assert result.boundaries == [("fix", "conda:libopenblas", "0.3.21", "0.3.23")]
    assert [cause["package"] for cause in result.findings[0]["cause"]] == ["conda:libopenblas"]
