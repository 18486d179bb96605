"""Tiny PyTorch models of real architectures, and their ONNX files from both exporters.

Each maps its inputs to one array, and has random weights, as after training.
"""

import torch
import transformers
from torch import nn
from torch.nn import functional

VOCABULARY = 48
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
# Dynamo can't export T5 and Swin with PyTorch's own attention, nor either exporter grouped experts.
EAGER = {"attn_implementation": "eager"}
EXPERTS = {"num_local_experts": 3, "experts_implementation": "batched_mm"}


class Text(nn.Module):
    """A language model's logits. The last row of a batch is padded on the right."""

    dynamic = (0, 1)

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask, use_cache=False).logits

    @staticmethod
    def inputs(batch, length):
        mask = torch.ones(batch, length, dtype=torch.long)
        mask[-1, -2:] = 0
        return torch.randint(VOCABULARY, (batch, length)), mask


class TextLoss(Text):
    def forward(self, ids, mask):
        labels = ids.masked_fill(mask == 0, -100)
        return self.model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss


class Translation(Text):
    def forward(self, ids, mask):
        inputs = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": ids.flip(1)}
        return self.model(**inputs, use_cache=False).logits


class Image(nn.Module):
    dynamic = (0,)

    @staticmethod
    def inputs(batch, length):
        return (torch.randn(batch, 3, 16, 16),)


class Classifier(Image):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, image):
        return self.model(image).logits


class UNet(Image):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            return nn.Sequential(convolution, nn.GroupNorm(2, outputs), nn.SiLU())

        self.down, self.middle, self.up = block(3, 4), block(4, 8), block(12, 4)
        self.out = nn.ConvTranspose2d(4, 2, 1)

    def forward(self, image):
        skip = self.down(image)
        low = self.middle(functional.avg_pool2d(skip, 2))
        high = functional.interpolate(low, scale_factor=2.0)
        return self.out(self.up(torch.cat([skip, high], 1)))


class FrozenBatchNorm(nn.Module):
    """As in detection backbones: four buffers and no parameter."""

    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, 0.5 + torch.rand(channels))

    def forward(self, x):
        weight, bias, mean, variance = (b.reshape(1, -1, 1, 1) for b in self.buffers())
        scale = weight * (variance + 1e-5).rsqrt()
        return x * scale + (bias - mean * scale)


class Scaled(Image):
    """Learned scalars and vectors beside buffers and literals that are used in the same ways."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))
        self.register_buffer("table", torch.sin(torch.arange(24.0)).view(4, 6), persistent=False)
        self.patches, self.head = nn.Conv2d(3, 6, 8, 8), nn.Linear(6, 5)
        self.gamma, self.gain = nn.Parameter(torch.ones(6)), nn.Parameter(torch.ones(()))
        self.frozen = FrozenBatchNorm(6)
        angles = torch.arange(9.0)[:, None] * torch.tensor([1, 0.1, 0.01])
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], 1))
        self.register_buffer("visible", torch.ones(4, 4).tril())

    def forward(self, image):
        x = self.frozen(self.patches((image - self.mean) / self.std)).flatten(2).transpose(1, 2)
        x = x + self.table + self.positions[: x.shape[1]]
        x = (x @ x.transpose(1, 2)).masked_fill(self.visible == 0, -1e4).softmax(-1) @ x
        return 0.5 * self.head(self.gamma * x.tanh()) * self.gain


class Detector(Classifier):
    def forward(self, image):
        results = self.model(image)
        return torch.cat([results.logits, results.pred_boxes], -1)


class Contrastive(Text):
    dynamic = ()

    def forward(self, ids, image):
        return self.model(input_ids=ids, pixel_values=image).logits_per_image

    @staticmethod
    def inputs(batch, length):
        return torch.randint(VOCABULARY, (3, 7)), torch.randn(3, 3, 16, 16)


class Speech(Classifier):
    @staticmethod
    def inputs(batch, length):
        return (torch.randn(batch, 160),)


class VqVae(Image):
    """Its codebook learns by the usual loss, or with `decay` as a moving average."""

    def __init__(self, decay=None):
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.Tanh())
        self.codebook, self.decoder = nn.Embedding(6, 4), nn.ConvTranspose2d(4, 3, 4, 4)
        self.decay = decay
        if decay:
            self.register_buffer("counts", torch.ones(6))
            self.register_buffer("sums", self.codebook.weight.detach().clone())

    def forward(self, image):
        z = self.encoder(image).permute(0, 2, 3, 1)
        ids = (z[..., None, :] - self.codebook.weight).square().sum(-1).argmin(-1)
        codes = self.codebook(ids)
        loss = 0.25 * functional.mse_loss(z, codes.detach())
        if not self.decay:
            loss = loss + functional.mse_loss(codes, z.detach())
        elif self.training:
            chosen = functional.one_hot(ids.flatten(), 6).float()
            self.counts.data.mul_(self.decay).add_(chosen.sum(0), alpha=1 - self.decay)
            with torch.no_grad():
                self.sums.lerp_(chosen.T @ z.flatten(0, 2), 1 - self.decay)
            self.codebook.weight.data.copy_(self.sums / self.counts[:, None])
        return self.decoder((z + (codes - z).detach()).permute(0, 3, 1, 2)) + loss


def _decoder(family, wrapper=Text, **settings):
    config = transformers.AutoConfig.for_model(family, **DECODER | settings)
    return wrapper(transformers.AutoModelForCausalLM.from_config(config))


def _gpt2(wrapper=Text, **settings):
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 512}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, **sizes | settings)
    return wrapper(transformers.GPT2LMHeadModel(config))


def _t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=VOCABULARY, **sizes, **EAGER)
    return Translation(transformers.T5ForConditionalGeneration(config))


def _bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY, **ENCODER)
    return Text(transformers.BertForMaskedLM(config))


def _vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **ENCODER)
    return Classifier(transformers.ViTForImageClassification(config))


def _swin():
    sizes = {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 2, "mlp_ratio": 2}
    sizes |= {"drop_path_rate": 0.0}
    config = transformers.SwinConfig(image_size=16, patch_size=4, num_labels=3, **sizes, **EAGER)
    return Classifier(transformers.SwinForImageClassification(config))


def _seq2seq(family, **settings):
    sizes = {"d_model": 16, "max_position_embeddings": 16, "pad_token_id": 1, "dropout": 0.0}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 24}
    return transformers.AutoConfig.for_model(family, **sizes | settings)


def _translator(family):
    config = _seq2seq(family, vocab_size=VOCABULARY, decoder_start_token_id=1)
    return Translation(transformers.AutoModelForSeq2SeqLM.from_config(config))


def _detr():
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    backbone = transformers.ResNetConfig(**sizes, out_features=["stage1"])
    config = _seq2seq("detr", backbone_config=backbone, num_queries=3, num_labels=2)
    return Detector(transformers.DetrForObjectDetection(config))


def _clip():
    text = ENCODER | {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
    vision = ENCODER | {"image_size": 16, "patch_size": 8}
    config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    module = Contrastive(transformers.CLIPModel(config))
    nn.init.constant_(module.model.logit_scale, 0.5)  # The default makes large steps chaotic.
    return module


def _wav2vec2(**settings):
    sizes = {"conv_dim": [8, 8], "conv_kernel": [4, 3], "conv_stride": [3, 2], "vocab_size": 5}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(**ENCODER | sizes | settings)
    return Speech(transformers.Wav2Vec2ForCTC(config))


MODELS = {
    "bart": lambda: _translator("bart"),
    "marian": lambda: _translator("marian"),
    "detr": _detr,
    "clip": _clip,
    "wav2vec2": _wav2vec2,
    "wav2vec2_without_noise": lambda: _wav2vec2(
        **{f"{part}_dropout": 0.0 for part in ("hidden", "activation", "attention", "final")},
        layerdrop=0.0,
        mask_time_prob=0.0,
    ),
    "vq_vae": VqVae,
    "vq_vae_ema": lambda: VqVae(decay=0.8),
    "gpt2": _gpt2,
    "llama": lambda: _decoder("llama", num_hidden_layers=1),
    "t5": _t5,
    "bert": _bert,
    "vit": _vit,
    "swin": _swin,
    "mixtral": lambda: _decoder("mixtral", num_hidden_layers=1, **EXPERTS),
    "unet": UNet,
    "scaled": Scaled,
    "llama_loss": lambda: _decoder("llama", TextLoss),
    "gpt2_eager_loss": lambda: _gpt2(TextLoss, **EAGER),
}
EXPORTERS = {
    "torchscript": {"dynamo": False},
    "unfolded": {"dynamo": False, "do_constant_folding": False},
    "dynamo": {"dynamo": True, "external_data": False, "verbose": False},
    "unoptimised": {"dynamo": True, "external_data": False, "verbose": False, "optimize": False},
}


def build(name):
    torch.manual_seed(0)
    module = MODELS[name]().eval()
    with torch.no_grad():
        for weight in module.parameters():  # Exporters merge weights that are equal.
            weight += 0.1 * torch.randn_like(weight)
    return module


def export(module, exporter, path, **options):
    example, options = module.inputs(2, 6), EXPORTERS[exporter] | options
    names = [f"x{i}" for i in range(len(example))]
    if options["dynamo"]:
        axes = dict.fromkeys(module.dynamic, torch.export.Dim.DYNAMIC)
        options["dynamic_shapes"] = (axes,) * len(names)
    else:
        axes = {axis: ("batch", "length")[axis] for axis in module.dynamic}
        options["dynamic_axes"] = dict.fromkeys(names, axes)
    torch.onnx.export(module, example, path, input_names=names, **options)
    return path
