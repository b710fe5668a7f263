"""Every function of torch's and of Python's that memkit stands in front of. It needs no torch.

Those of other libraries are in integrations/. One that is not required is absent from older torch.
"""

from memkit.compat.patching import Patch

_MAIL = "passes objects between the ranks that run"

BACKWARD = Patch("finds where backward begins and ends", "torch.autograd._engine_run_backward")
ZERO_GRAD = Patch("keeps old gradients out of forward's peak", "torch.optim.Optimizer.zero_grad")
READ_STATISTICS = Patch(
    "shows other code the peaks that it would see without memkit",
    "torch._C._cuda_memoryStats",
    "torch._C._accelerator_getDeviceStats",
)
RESET_PEAKS = Patch(
    "notes the peak before other code resets it",
    "torch._C._cuda_resetPeakMemoryStats",
    "torch._C._accelerator_resetPeakStats",
)
HAS_CUDA = Patch("answers an import in the server without starting CUDA", "torch.cuda.is_available")
START_CUDA = Patch("keeps an import in the server from starting CUDA", "torch._C._cuda_init")
RECORD_HISTORY = Patch(
    "notices a workload that records the allocator's history itself",
    "torch._C._cuda_record_memory_history",
)
SET_ANOMALY_MODE = Patch("keeps anomaly mode on for attribution", "torch.set_anomaly_enabled")
NODE_TRACEBACK = Patch(
    "stores a short tag in each autograd node, instead of a traceback",
    "torch.fx.traceback.format_stack",
)
CLEAR_AUTOCAST = Patch("tells what only autocast's cache held", "torch.clear_autocast_cache")
SUBMIT = Patch(
    "counts what a pool's thread allocates to the line that gave it the work",
    "concurrent.futures.thread.ThreadPoolExecutor.submit",
)
RENDEZVOUS = Patch("lets one rank start alone", "torch.distributed.distributed_c10d.rendezvous")
NEW_PROCESS_GROUP = Patch(
    "makes each process group a fake one",
    "torch.distributed.distributed_c10d._new_process_group_helper",
)
PADDING_IS_FASTER = Patch(
    "takes the likely outcome of a timing",
    "torch._inductor.fx_passes.pad_mm.is_padded_faster|should_pad",  # the second before torch 2.11
)
LAUNCH_COMPILED = Patch(
    "counts the bytes of a kernel of torch.compile",
    "torch._inductor.runtime.triton_heuristics.CachingAutotuner.run",
)
REPLAY_GRAPH = Patch("notices work that cannot be counted", "torch.cuda.CUDAGraph.replay")
NEW_OPTIMIZER = Patch(
    "tells a script with an optimizer from one without", "torch.optim.Optimizer.__init__"
)
EXIT = Patch("notices an error that a script turns into an exit", "sys.exit")
EXIT_AT_ONCE = Patch("gets the result of a process that skips its exit handlers", "os._exit")
LAUNCH_AGENT = Patch("starts only the chosen ranks", "torch.distributed.launcher.api.launch_agent")
SPAWN = Patch("starts only the chosen ranks", "torch.multiprocessing.spawn.start_processes")
SHARDED_SAVE = Patch(
    "lets a rank save its shards without the others",
    "torch.distributed.checkpoint.state_dict_saver._save_state_dict",
)
SEND_OBJECTS = Patch(_MAIL, "torch.distributed.distributed_c10d.send_object_list")
RECEIVE_OBJECTS = Patch(_MAIL, "torch.distributed.distributed_c10d.recv_object_list")
BROADCAST_OBJECTS = Patch(_MAIL, "torch.distributed.distributed_c10d.broadcast_object_list")
PIPELINE_WARM_UP = Patch(
    "lets a pipeline's stage that knows its shapes run alone",
    "torch.distributed.pipelining.schedules._PipelineSchedule._warmup_p2p",
    is_required=False,
)
TRUNCATED_NORMAL = Patch(
    "ends a loop that would draw for ever, on weights that are left as zeros",
    "torch.nn.init._no_grad_trunc_normal_",
)
NEW_ADAM = Patch("tries a fused optimizer, for --advise", "torch.optim.Adam.__init__")
ZIP_CHECKSUMS = Patch("saves made-up weights unread", "torch.serialization.get_crc32_options")
_SAVING = "gives a save a phase of its own"
SAVE_STATE = Patch(_SAVING, "torch.nn.Module.state_dict")
GATHER_STATE = Patch(
    _SAVING,
    *(
        f"torch.distributed.checkpoint.state_dict.get_{x}state_dict"
        for x in ("model_", "optimizer_", "")
    ),
    is_required=False,
)
LOAD_LIBRARY = Patch(
    "lets an extension run that has its own copy of the CUDA runtime",
    "ctypes.CDLL.__init__",
    "importlib.machinery.ExtensionFileLoader.create_module",
)
MODULE_CALL = Patch("sees each call of a model, and may skip it", "torch.nn.Module.__call__")
_BRANCHES = "notices a branch that a made-up value chooses"
ITEM = Patch(_BRANCHES, "torch.Tensor.item")
TRUTH = Patch(_BRANCHES, "torch.Tensor.__bool__")
_BATCHES = "gives the one rank that runs the largest of all ranks' batches"
START_LOADING = Patch(_BATCHES, "torch.utils.data.dataloader._BaseDataLoaderIter.__init__")
NEXT_BATCH = Patch(_BATCHES, "torch.utils.data.dataloader._BaseDataLoaderIter.__next__")
FETCH_BATCH = Patch(_BATCHES, "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch")
# These are for a function under `measure`. A command has the sandbox instead.
TORCH_SAVE = Patch("diverts made-up checkpoints", "torch.save", "torch.serialization.save")
TORCH_LOAD = Patch("finds diverted checkpoints", "torch.load", "torch.serialization.load")
OPEN = Patch("keeps earlier checkpoints from being overwritten", "builtins.open", "io.open")
RENAME = Patch("keeps earlier checkpoints from being replaced", "os.rename", "os.replace")
REMOVE = Patch("keeps earlier checkpoints from being deleted", "os.remove", "os.unlink")
REMOVE_TREE = Patch("keeps earlier checkpoints from being deleted", "shutil.rmtree")
CHMOD = Patch("finds diverted checkpoints", "os.chmod")
