"""Small programs that use the real RETURNN, as text, for the tests of audit and bisect."""

DECODER = '''\
"""python decoder.py VERSION OUT [key=value ...]: a Transformer decoder in training mode."""
import ast, sys
import numpy as np, torch
import returnn.frontend as rf
from returnn.config import Config, global_config_ctx
from returnn.frontend.decoder.transformer import TransformerDecoder
from returnn.tensor import Dim, Tensor
from returnn.util.basic import BehaviorVersion


def run(**arguments):
    rf.select_backend_torch()
    rf.set_random_seed(1)
    rf.init_train_step_run_ctx(train_flag=True, step=0, epoch=1)
    batch, vocab = Dim(2, name="batch"), Dim(11, name="vocab")
    sizes = torch.tensor([6, 4], dtype=torch.int32)
    time = Dim(Tensor("n", dims=[batch], dtype="int32", raw_tensor=sizes), name="time")
    labels = torch.arange(12, dtype=torch.int32).reshape(2, 6) % 11
    x = Tensor("x", dims=[batch, time], dtype="int32", sparse_dim=vocab, raw_tensor=labels)
    size = Dim(16, name="model")
    decoder = TransformerDecoder(None, vocab, size, num_layers=2, num_heads=2, **arguments)
    state = decoder.default_initial_state(batch_dims=[batch])
    y, _ = decoder(x, spatial_dim=time, state=state)
    return y.copy_transpose([batch, time, vocab]).raw_tensor.detach().numpy()


if __name__ == "__main__":
    given = {k: ast.literal_eval(v) for k, v in (each.split("=") for each in sys.argv[3:])}
    BehaviorVersion.set(int(sys.argv[1]))
    with global_config_ctx(Config({k: v for k, v in given.items() if k.startswith("rf_")})):
        np.save(sys.argv[2], run(**{k: v for k, v in given.items() if not k.startswith("rf_")}))
'''

RNN_PY = """\
from returnn.__main__ import main

if __name__ == "__main__":
    main()
"""

TRAINING_CONFIG = """\
#!rnn.py
import os, tempfile
import returnn.frontend as rf
from returnn.frontend.encoder.conformer import ConformerConvSubsample, ConformerEncoder
from returnn.tensor import Dim, batch_dim

backend = "torch"
behavior_version = 21
task = "train"
device = "cpu"
model = (os.environ.get("MODEL") or tempfile.mkdtemp(dir=".")) + "/epoch"
num_epochs = 1
batch_size = 200
max_seqs = 3
learning_rate = 0.01
optimizer = {"class": "adam"}
log_verbosity = 1
torch_dataloader_opts = {"num_workers": WORKERS}
train = {"class": "Task12AXDataset", "num_seqs": 9}
time, feature, classes = Dim(None, name="time"), Dim(9, name="in"), Dim(2, name="classes")
extern_data = {
    "data": {"dims": [batch_dim, time, feature], "dtype": "float32"},
    "classes": {"dims": [batch_dim, time], "sparse_dim": classes, "dtype": "int32"},
}


def get_model(**_):
    channels, size = Dim(4, name="channels"), Dim(8, name="model")
    front = ConformerConvSubsample(feature, out_dims=[channels], filter_sizes=[(3, 3)], strides=[2])
    return ConformerEncoder(
        feature, size, num_layers=1, num_heads=2, conv_kernel_size=3, input_layer=front
    )


def train_step(*, model, extern_data, **_):
    x = rf.audio.specaugment(extern_data["data"], spatial_dim=time, feature_dim=feature)
    y, _ = model(x, in_spatial_dim=time)
    rf.reduce_sum(rf.sin(y), axis=model.out_dim).mark_as_loss("sine")


config = {}

locals().update(**config)
"""
