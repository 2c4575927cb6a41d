"""The explanations that a page shows beside its labels. A key is a label in lower case."""

_BASIS = (
    "How well measurements support a time. Calibrated: such ops were measured on this chip. Borrowed: the "
    "fit comes from a related chip. Extrapolated: such ops were not measured."
)
_CRITICAL_PATH = (
    "The chain of dependent tasks that determines the latency. Time saved elsewhere has no effect, unless it "
    "frees cores or bandwidth."
)
_DROP_IN = "Of the best candidate that changes neither the inputs, nor the outputs, nor the numerics."
_LATENCY = (
    "The predicted time of one inference on the device, without the copies from and to the host. Its "
    "interval should contain the measured time in 80% of cases."
)
_AICPU = (
    "General-purpose cores on the device. They run the ops that the AI Core does not support, more slowly."
)
_CONTEXT = "One unit of work in an FFTS+ task. The hardware starts it when its predecessors have finished."
_GEAR = "One of the static shapes that the model is compiled for. Each gear has its own plan."
_BOUND = (
    "The resource that limits the op on an idle chip. Cube or vector: arithmetic. Memory: device memory. "
    "Transfer: moves into the core's buffers. Launch: fixed overhead. Link: the link between devices."
)
_LIVE = "A buffer is live from its first use to its last. No memory plan can be smaller than the live bytes."

TERMS = {
    # Figures and columns.
    "latency": _LATENCY,
    "basis": _BASIS,
    "throughput": "Samples per second: the batch size divided by the latency.",
    "host copies": "The time to copy the inputs to the device (H2D) and the outputs to the host (D2H).",
    "lower bound": "No assignment of these ops to streams is faster: the longer of the longest chain of "
    "dependent ops and the time that the cores and the memory need for all ops.",
    "arena": "The one block of device memory that holds all activations, workspaces, inputs and outputs. "
    "It is safe in every legal order of the tasks, so it can exceed the peak of one run.",
    "weights": "The constants of the model in device memory, in addition to the arena.",
    "peak in this run": _LIVE,
    "live bytes": _LIVE,
    "streams": "In-order task queues on the device. Tasks of different streams can run at the same time.",
    "events": "Signals that make one stream wait for another.",
    "tasks": "The entries of the streams: kernel launches, copies, signals and jumps.",
    "context": _CONTEXT,
    "contexts": _CONTEXT,
    "ai cpu ops": _AICPU,
    "gear": _GEAR,
    "padding": "The fraction of the computed elements that only fill a real shape up to its gear.",
    "bound by": _BOUND,
    "critical path": _CRITICAL_PATH,
    "on critical path": _CRITICAL_PATH,
    "unit": "The processor that runs the op. AI_CORE: the Cube unit, or a core with both units. "
    "AI_VECTOR_CORE: a Vector core. MIX_AIC: both kinds of core. AI_CPU: a general-purpose core.",
    "blocks": "The parts that a kernel is split into. Each block runs on one core.",
    "macs": "Multiply-accumulate operations on the Cube unit.",
    "moved": "The bytes that the op reads and writes.",
    "fused from": "The nodes of your model that this one kernel computes.",
    "inserted for": "The nodes of your model that made the compiler insert this conversion.",
    "space": "Activation: a tensor between two ops. Workspace: temporary memory of one kernel. "
    "Input and output: the model's own.",
    "roofline": "Each Cube op's speed against its arithmetic per byte. The line is the chip's limit: memory "
    "bandwidth on the slope, fp16 arithmetic on the flat part. Above the slope, operands were in L2.",
    "at stake": "The time that this cause takes now. A change may recover only a part of it.",
    # Several devices.
    "rank": "One device of the cluster, with its own plan.",
    "rank memory": "The arena of activations, workspaces, inputs and outputs, and the communication buffers.",
    "compute": "The time in which the rank runs an op that is not a collective.",
    "communication": "The time in collectives, with the wait for other ranks. It can overlap with compute.",
    "hccl": "A collective, such as all-reduce, including the wait for the other ranks.",
    "busy time": "The time for which the busiest link of this kind transfers data.",
    # Serving.
    "ttft": "Time to first token: from the arrival of a request to its first output token, with queueing.",
    "tpot": "Time per output token: the mean time between the tokens of a request, after the first.",
    "end to end": "The time from the arrival of a request to its last token.",
    "output tokens/s": "The tokens that the whole deployment generates per second.",
    "deployment": "TP, PP and DP are the tensor, pipeline and data parallel sizes. EP is expert parallelism.",
    "kv cache": "The keys and values of the tokens of all running requests. It limits their number.",
    "preemptions": "Requests that were stopped and computed again, because the KV cache was full.",
    **{f"p{rank}": f"{rank}% of the requests take at most this time." for rank in (50, 90, 99)},
    # Predicted against measured times.
    "median error": "The median of the absolute errors, each as a fraction of the measured time.",
    "bias": "The median of the signed errors. It is positive if the predictions are too long.",
    "in interval": "The fraction of the measured times that are inside their 80% prediction interval.",
    # Accuracy.
    "cosine": "Cosine similarity with the float32 tensor. It must be above 0.99, and it ignores scale.",
    "distance": "The norm of the error divided by the norm of the float32 tensor. It must be below 0.05.",
    "kl": "Kullback-Leibler divergence from the float32 tensor. It must be below 0.005.",
    "saturated": "The fraction of the values that are outside the range of the quantized type.",
    "ties with": "The difference is within the 80% interval of the prediction, so measure it on a card.",
    "drop-in latency": _DROP_IN,
    "drop-in mean latency": _DROP_IN,
    "drop-in throughput": _DROP_IN,
    "drop-in memory": _DROP_IN,
    "total memory": "The arena plus the weights.",
}

CHECK_DESCRIPTIONS = {
    "ordering and memory": "Can any legal order of the tasks give a race, a deadlock or a wrong address?",
    "ordering across ranks": "Do the collectives of all ranks match, without a race or a deadlock?",
    "chip limits": "Are the streams, events and memory within the limits of the chip?",
    "budgets": "Is the result within the limits of the --max_... flags?",
    "timing": "How long does it take on the simulated device?",
    "numerics": "What are the outputs for the input data, and does any op overflow?",
    "accuracy": "Do the outputs match those of a float32 run?",
    "comparison": "How does it differ from the baseline or the capture?",
    "device memory": "Do the weights, the activations and a KV cache fit on each device?",
    "shared cards": "Are the models that share a card together within its limits?",
    "latency_us": "Did the latency grow by more than its budget?",
    "memory_bytes": "Did the arena grow by more than its budget?",
    "weight_bytes": "Did the weights grow by more than their budget?",
    "streams": "Did the number of streams grow by more than its budget?",
    "events": "Did the number of events grow by more than its budget?",
    "aicpu_ops": "Did more ops move to the AI CPU than the budget allows?",
}
"""The question that each check answers. A check that ran may have failed, so none of these is a statement."""
