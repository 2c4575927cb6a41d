"""Compares the LLM kernels with two published profiles: python benchmarks/llm_kernels.py

The times are from Azhu-c/zxavllm (one layer with the shapes of Qwen3-30B-A3B) and from
ParanoidHW/kernel_evaluation (medians of a LongCat decode). Neither states its context length or its routing,
so attention is omitted, and routing is assumed to be uniform. Weights and caches are not in L2.
The first profile has 16 of 128 experts, so its grouped products are assumed to serve 8 ranks of 12 tokens.
"""

import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from npuflow.data.chips.profiles import load_chip
from npuflow.simulator.ops.cost import estimate_kernel_cost
from npuflow.simulator.ops.tiling.default import choose_tiles
from support.single_nodes import make_workload

DECODE = {"query_lengths": [1], "context_lengths": [1024]}
QWEN, LONGCAT = DECODE | {"sequence_counts": [12]}, DECODE | {"sequence_counts": [4]}
QWEN_ROUTING = {"token_count": 8 * 12, "top_k": 8, "expert_count": 128}

# The measured microseconds, the op, its operands and its attributes. "*" marks an operand that is not in L2.
KERNELS = {
    "Qwen3-30B-A3B": [
        (23.8, "MatMul", "12,2048 2048,5120*", {}),
        (11.8, "SplitQkvRmsNormRope", "12,5120 12,64 12,64 128* 128*", {"num_heads": 32, "num_kv_heads": 4}),
        (4.2, "ScatterPaKvCache", "12,4,128 16384,4,128* 12,4,128 16384,4,128*", QWEN),
        (20.3, "MatMul", "12,4096 4096,2048*", {}),
        (4.2, "AddRmsNorm", "12,2048 12,2048 2048*", {}),
        (6.5, "MatMul", "12,2048 2048,128*", {}),
        (7.2, "MoeGatingTopK", "12,128", {"top_k": 8}),
        (77.3, "GroupedMatmul", "1536,2048 16,1536,2048* 16:int32", QWEN_ROUTING),
        (15.3, "SwiGlu", "1536,1536", {}),
        (37.1, "GroupedMatmul", "1536,768 16,2048,768* 16:int32", QWEN_ROUTING),
    ],
    "LongCat": [
        (
            31.3,
            "MlaProlog",
            "4,3072 1536,3072* 1536,1536* 8,512,128* 576,3072* 1536* 512* 4,32 4,32 20608,1,576*",
            LONGCAT,
        ),
        (6.7, "TransposeBatchMatMul", "4,8,512 8,128,512*", {}),
        (2.6, "AddRmsNorm", "4,3072 4,3072 3072*", {}),
        (3.7, "AddRmsNorm", "4,3072 4,3072 3072*", {"quantize": 1}),
        (3.6, "MoeGatingTopK", "4,384:float32 384:float32*", {"top_k": 12}),
        (3.5, "DynamicQuant", "4,3072", {}),
        (15.0, "DynamicQuant", "384,3072", {}),
        (29.7, "QuantBatchMatmul", "4,3072:int8 12288,3072:int8* 12288* 4", {"dtype": "bfloat16"}),
        (6.8, "SwiGlu", "4,12288", {"quantize": 1}),
        (12.9, "SwiGlu", "384,2048", {"quantize": 1}),
        (20.5, "QuantBatchMatmul", "4,6144:int8 3072,6144:int8* 3072* 4", {"dtype": "bfloat16"}),
    ],
}


def parse_operand(text):
    dims, _, dtype = text.rstrip("*").partition(":")
    return tuple(map(int, dims.split(","))), dtype or "bfloat16"


def main():
    chip, errors = load_chip("Ascend910_9382"), []
    for profile, kernels in KERNELS.items():
        predictions = []
        for measured_us, op_type, operands, attributes in kernels:
            op_name = op_type if op_type == "MatMul" else f"npuflow.{op_type}"
            workload = make_workload(op_name, *map(parse_operand, operands.split()), **attributes)
            cold = tuple(float(operand.endswith("*")) for operand in operands.split())
            cost = estimate_kernel_cost(workload, choose_tiles(workload, chip, False), chip, cold)
            predictions.append(cost.launch_us + cost.core_us)
            errors.append(predictions[-1] / measured_us - 1)
            print(f"{op_type:24}{measured_us:7.1f} us, predicted{predictions[-1]:7.1f}{errors[-1]:+7.0%}")
        total_us = sum(kernel[0] for kernel in kernels)
        print(f"{profile}: {total_us:.1f} us, predicted {sum(predictions):.1f}\n")
    print(f"Median error: {statistics.median(map(abs, errors)):.0%}")


if __name__ == "__main__":
    main()
