"""The networks that have published latencies but no exported graph, by their published names."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import onnx

from . import classifiers, detectors, transformers
from .builder import NetworkBuilder


class Network(NamedTuple):
    build: Callable[[NetworkBuilder], classifiers.Outputs]

    def build_model(self, batch: int) -> onnx.ModelProto:
        net = NetworkBuilder(batch)
        return net.build_model(*self.build(net))


NETWORKS = {
    "ResNet-18": Network(partial(classifiers.build_resnet, depths=(2, 2, 2, 2), bottleneck=False)),
    "ResNet-50": Network(partial(classifiers.build_resnet, depths=(3, 4, 6, 3))),
    "ResNet-152": Network(partial(classifiers.build_resnet, depths=(3, 8, 36, 3))),
    "ResNeXt-50": Network(partial(classifiers.build_resnet, depths=(3, 4, 6, 3), groups=32)),
    "DenseNet-121": Network(classifiers.build_densenet121),
    "InceptionV3": Network(classifiers.build_inception_v3),
    "AlexNet": Network(classifiers.build_alexnet),
    "VGG-16": Network(classifiers.build_vgg16),
    "SSD300 VGG-16": Network(detectors.build_ssd300),
    "SqueezeNet 1.1": Network(classifiers.build_squeezenet),
    "MobileNetV1": Network(classifiers.build_mobilenet_v1),
    "MobileNetV3-Large": Network(classifiers.build_mobilenet_v3),
    "EfficientNet-B0": Network(partial(classifiers.build_efficientnet, width=1, depth=1, size=224)),
    "EfficientNet-B3": Network(partial(classifiers.build_efficientnet, width=1.2, depth=1.4, size=300)),
    "YOLOv3": Network(detectors.build_yolo_v3),
    "YOLOX-tiny": Network(detectors.build_yolox_tiny),
    "ViT-S": Network(partial(transformers.build_vit, width=384, patch=16, size=224)),
    "ViT-B/16 224": Network(partial(transformers.build_vit, width=768, patch=16, size=224)),
    "ViT-B/8 224": Network(partial(transformers.build_vit, width=768, patch=8, size=224)),
    "ViT-B/32 384": Network(partial(transformers.build_vit, width=768, patch=32, size=384)),
}
