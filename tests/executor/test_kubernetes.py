"""What can be shown of `images/node` without Kubernetes."""

import re
from importlib.metadata import version

import yaml

from matrix import host

IMAGES = host.shipped("images")


def test_rays_autoscaler_reads_the_example_as_a_cpu_group_and_a_gpu_group_that_start_empty():
    from ray.autoscaler._private.kuberay import autoscaling_config

    cluster = yaml.safe_load((IMAGES / "node/raycluster.yaml").read_text())
    assert cluster["spec"]["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    cluster["metadata"]["namespace"] = "default"
    config = autoscaling_config._derive_autoscaling_config_from_ray_cr(cluster)
    groups = {
        name: (group["min_workers"], group["resources"]["CPU"], group["resources"].get("GPU", 0))
        for name, group in config["available_node_types"].items()
    }
    assert groups == {config["head_node_type"]: (0, 0, 0), "cpu": (0, 8, 0), "gpu": (0, 4, 1)}


def test_the_nodes_image_has_all_that_the_base_images_give_a_stage():
    def packages(name):
        text = (IMAGES / name / "Dockerfile").read_text()
        return set(re.search(r"--no-install-recommends([^&]+)", text)[1].split())

    assert packages("cpu") | packages("compilers") | packages("vulkan") <= packages("node")
