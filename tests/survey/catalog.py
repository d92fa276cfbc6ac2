"""The architectures of the survey, each with a tiny configuration."""

# ruff: noqa: C408  (dict(name=...) reads like the call of the config that it becomes)

from functools import partial

import torch

from tests.survey.architecture import VOCABULARY, Architecture, Input

WAVE = Input((None,), 150, 400)
CHANNEL_WAVE = Input((1, None), 60, 200)
FRAMES = Input((None, 16), 20, 60)
IMAGE = Input((3, None, None), 33, 72)
SMALL_IMAGE = Input((3, None, None), 17, 40)
TEXT = Input((None,), 5, 24, tokens=True)

ENCODER = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
WAV2VEC = ENCODER | dict(
    conv_dim=(8, 8),
    conv_stride=(5, 2),
    conv_kernel=(10, 3),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
)
SEQ2SEQ = dict(
    d_model=16,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=24,
    decoder_ffn_dim=24,
)
WORDS = dict(vocab_size=VOCABULARY, pad_token_id=1, bos_token_id=0, eos_token_id=2)
BERT = ENCODER | WORDS
LLAMA = BERT | dict(num_key_value_heads=1, use_cache=False)
T5 = dict(vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
STAGES = dict(hidden_sizes=[8, 8, 16, 16], depths=[1] * 4)
VIT = ENCODER | dict(image_size=32, patch_size=8)
SWIN = dict(embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=2, image_size=32)
PYRAMID = dict(
    num_encoder_blocks=2,
    depths=[1, 1],
    sr_ratios=[2, 1],
    hidden_sizes=[8, 16],
    patch_sizes=[7, 3],
    strides=[4, 2],
    num_attention_heads=[1, 2],
    mlp_ratios=[2, 2],
)
BACKBONE = STAGES | dict(model_type="resnet", embedding_size=8, out_features=["stage3"])
DETR = SEQ2SEQ | dict(backbone_config=BACKBONE, num_queries=5)
ANY_SIZE = dict(interpolate_pos_encoding=True)
NO_CACHE = dict(use_cache=False)

speech = partial(Architecture, family="speech", mask="attention_mask")
codec = partial(Architecture, family="codec", input=CHANNEL_WAVE)
synthesis = partial(Architecture, family="synthesis")
vision = partial(Architecture, family="vision", input=IMAGE)
text = partial(Architecture, family="text", input=TEXT, mask="attention_mask")


def short_durations(model):
    model.duration_predictor.linear.weight.mul_(0.3)
    model.duration_predictor.linear.bias.fill_(1.0)


SPEECH = [
    # The processors of wav2vec2-base and HuBERT give no mask.
    speech("Wav2Vec2", input=WAVE, config=WAV2VEC, model="Wav2Vec2ForCTC", mask=""),
    speech("Hubert", input=WAVE, config=WAV2VEC, mask=""),
    speech("WavLM", input=WAVE, config=WAV2VEC),
    speech("Data2VecAudio", input=WAVE, config=WAV2VEC | dict(num_conv_pos_embeddings=2)),
    speech(
        "UniSpeech",
        input=WAVE,
        config=WAV2VEC | dict(feat_extract_norm="layer", do_stable_layer_norm=True),
        model="UniSpeechForSequenceClassification",
    ),
    speech(
        "UniSpeechSat",
        input=WAVE,
        config=WAV2VEC
        | dict(tdnn_dim=(8, 8), tdnn_kernel=(3, 3), tdnn_dilation=(1, 2), xvector_output_dim=8),
        model="UniSpeechSatForXVector",
    ),
    speech("SEW", input=WAVE, config=WAV2VEC),
    speech("SEWD", input=WAVE, config=WAV2VEC | dict(position_buckets=8)),
    speech(
        "Wav2Vec2Conformer", input=WAVE, config=WAV2VEC | dict(position_embeddings_type="relative")
    ),
    speech(
        "Wav2Vec2Bert",
        input=FRAMES,
        config=ENCODER | dict(feature_projection_input_dim=16, conv_depthwise_kernel_size=5),
    ),
    speech(
        "Parakeet",
        input=FRAMES,
        config=ENCODER | dict(subsampling_conv_channels=4, num_mel_bins=16),
        model="ParakeetEncoder",
    ),
    speech(
        "Lasr",
        input=Input((None, 16), 30, 70),
        config=ENCODER | dict(subsampling_conv_channels=4, num_mel_bins=16, conv_kernel_size=4),
        model="LasrEncoder",
    ),
    speech(
        "Moonshine",
        input=Input((None,), 2000, 6000),
        config=WORDS
        | dict(hidden_size=32, intermediate_size=24, decoder_start_token_id=0)
        | dict(encoder_num_hidden_layers=1, decoder_num_hidden_layers=1)
        | dict(encoder_num_attention_heads=2, decoder_num_attention_heads=2),
        options=NO_CACHE,
        decoder=True,
    ),
    speech(
        "Speech2Text",
        input=FRAMES,
        config=SEQ2SEQ | WORDS | dict(conv_channels=8, input_feat_per_channel=16),
        options=NO_CACHE,
        decoder=True,
    ),
    speech(
        "SpeechT5",
        input=WAVE,
        config=WAV2VEC | SEQ2SEQ | WORDS,
        model="SpeechT5ForSpeechToText",
        options=NO_CACHE,
        decoder=True,
    ),
]

CODECS = [
    codec(
        "Encodec",
        config=dict(hidden_size=8, num_filters=4, upsampling_ratios=[4, 2], codebook_size=16)
        | dict(num_lstm_layers=1, sampling_rate=800, target_bandwidths=[2.0]),
    ),
    codec(
        "Dac",
        config=dict(encoder_hidden_size=4, decoder_hidden_size=16, downsampling_ratios=[2, 4])
        | dict(n_codebooks=2, codebook_size=16, codebook_dim=4),
    ),
    codec(
        "Mimi",
        config=ENCODER
        | dict(num_key_value_heads=2, head_dim=8, num_filters=4, upsampling_ratios=[4, 2])
        | dict(codebook_size=16, codebook_dim=8, vector_quantization_hidden_dimension=8)
        | dict(num_quantizers=3, upsample_groups=16, sampling_rate=200, sliding_window=6),
    ),
]

SYNTHESIS = [
    synthesis(
        "Vits",
        input=TEXT,
        config=ENCODER
        | dict(vocab_size=VOCABULARY, ffn_dim=24, flow_size=8, spectrogram_bins=8)
        | dict(upsample_initial_channel=16, upsample_rates=[2, 2], upsample_kernel_sizes=[4, 4])
        | dict(resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1, 3]])
        | dict(prior_encoder_num_flows=1, prior_encoder_num_wavenet_layers=2)
        | dict(posterior_encoder_num_wavenet_layers=1, duration_predictor_num_flows=2)
        | dict(noise_scale=0.0, noise_scale_duration=0.0),
        mask="attention_mask",
    ),
    synthesis(
        "FastSpeech2Conformer",
        input=TEXT,
        config=dict(vocab_size=VOCABULARY, hidden_size=16, num_mel_bins=8)
        | dict(encoder_layers=1, decoder_layers=1, encoder_linear_units=8, decoder_linear_units=8)
        | dict(speech_decoder_postnet_layers=2, speech_decoder_postnet_units=8)
        | dict(duration_predictor_channels=8, energy_predictor_channels=8)
        | dict(pitch_predictor_channels=8, pitch_predictor_layers=2),
        mask="attention_mask",
        dtype=torch.float32,
        adjust=short_durations,
    ),
    synthesis(
        "SpeechT5HifiGan",
        input=FRAMES,
        config=dict(model_in_dim=16, upsample_initial_channel=16, upsample_rates=[4, 2])
        | dict(upsample_kernel_sizes=[8, 4], resblock_kernel_sizes=[3, 7])
        | dict(resblock_dilation_sizes=[[1, 3], [1, 3]]),
        model="SpeechT5HifiGan",
    ),
]

VISION = [
    vision("ResNet", config=STAGES | dict(embedding_size=8), model="ResNetForImageClassification"),
    vision("RegNet", config=STAGES | dict(embedding_size=8, groups_width=4)),
    vision("Bit", config=STAGES | dict(embedding_size=8, num_groups=2, global_padding="same")),
    vision("ConvNext", config=STAGES),
    vision("ConvNextV2", config=STAGES),
    vision("MobileNetV1", config=dict(depth_multiplier=0.03)),
    vision("MobileNetV2", config=dict(depth_multiplier=0.05, finegrained_output=False)),
    vision(
        "EfficientNet",
        config=dict(width_coefficient=0.25, depth_coefficient=1.0, hidden_dim=320)
        | dict(kernel_sizes=[3, 5, 3], in_channels=[32, 16, 24], out_channels=[16, 24, 40])
        | dict(strides=[1, 2, 2], num_block_repeats=[1, 2, 1], expand_ratios=[1, 2, 2]),
    ),
    vision(
        "MobileViT",
        config=dict(hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8] * 7, num_attention_heads=2)
        | dict(expand_ratio=1.0),
    ),
    vision("PoolFormer", config=STAGES),
    vision("SwiftFormer", config=dict(depths=[2, 1], embed_dims=[8, 16], downsamples=[True] * 2)),
    vision(
        "FocalNet",
        config=dict(embed_dim=8, hidden_sizes=[8, 16], depths=[1, 1])
        | dict(focal_levels=[2, 2], focal_windows=[3, 3]),
    ),
    vision(
        "HGNetV2",
        config=dict(stem_channels=[3, 8, 8], stage_in_channels=[8] * 4, hidden_sizes=[8] * 4)
        | dict(stage_mid_channels=[8] * 4, stage_out_channels=[8] * 4)
        | dict(stage_num_blocks=[1] * 4, stage_numb_of_layers=[1] * 4),
        model="HGNetV2ForImageClassification",
    ),
    vision("ViT", input=SMALL_IMAGE, config=VIT, options=ANY_SIZE),
    vision("Dinov2", input=SMALL_IMAGE, config=VIT),
    vision("DINOv3ViT", input=SMALL_IMAGE, config=VIT),
    vision("Beit", input=SMALL_IMAGE, config=VIT | dict(use_relative_position_bias=True)),
    vision("CLIPVision", input=SMALL_IMAGE, config=VIT, options=ANY_SIZE),
    vision(
        "Yolos",
        input=SMALL_IMAGE,
        config=VIT | dict(image_size=[32, 32], num_detection_tokens=3),
        model="YolosForObjectDetection",
    ),
    vision("Swin", input=SMALL_IMAGE, config=SWIN),
    vision("Swinv2", input=SMALL_IMAGE, config=SWIN),
    vision("Cvt", config=dict(embed_dim=[8, 8, 16], num_heads=[1, 2, 2], depth=[1, 2, 3])),
    vision(
        "Segformer",
        input=SMALL_IMAGE,
        config=PYRAMID | dict(decoder_hidden_size=8),
        model="SegformerForSemanticSegmentation",
    ),
    vision("PvtV2", input=SMALL_IMAGE, config=PYRAMID),
    vision(
        "GLPN",
        input=SMALL_IMAGE,
        config=PYRAMID | dict(decoder_hidden_size=8),
    ),
    vision(
        "UperNet",
        config=dict(hidden_size=8, pool_scales=[1, 2], use_auxiliary_head=False)
        | dict(backbone_config=BACKBONE | dict(out_features=["stage1", "stage2"])),
        model="UperNetForSemanticSegmentation",
    ),
    vision("Detr", config=DETR, model="DetrForObjectDetection", mask="pixel_mask"),
    vision("ConditionalDetr", config=DETR, mask="pixel_mask"),
]

LANGUAGE = [
    text("Bert", config=BERT),
    text("Roberta", config=BERT, mask=""),
    text("DistilBert", config=WORDS | dict(dim=16, n_layers=2, n_heads=2, hidden_dim=24)),
    text("Albert", config=BERT | dict(embedding_size=8)),
    text("Electra", config=BERT | dict(embedding_size=8), model="ElectraForMaskedLM"),
    text("MPNet", config=BERT),
    text("DebertaV2", config=BERT | dict(relative_attention=True, conv_kernel_size=3)),
    text("ConvBert", config=BERT | dict(embedding_size=16, conv_kernel_size=5)),
    text("SqueezeBert", config=BERT | dict(embedding_size=16)),
    text("RoFormer", config=BERT),
    text("ModernBert", config=BERT | dict(local_attention=4, cls_token_id=0, sep_token_id=2)),
    text("Longformer", config=BERT | dict(attention_window=4)),
    text("Nystromformer", config=BERT | dict(conv_kernel_size=5)),
    text(
        "Funnel",
        config=dict(vocab_size=VOCABULARY, block_sizes=[1, 1], d_model=16, n_head=2)
        | dict(d_head=8, d_inner=24, num_decoder_layers=1),
    ),
    text("FNet", config=WORDS | dict(hidden_size=16, num_hidden_layers=2), mask=""),
    text("T5", config=T5, options=NO_CACHE, decoder=True),
    text("Bart", config=SEQ2SEQ | WORDS, options=NO_CACHE, decoder=True),
    text("GPT2", config=WORDS | dict(n_embd=16, n_layer=2, n_head=2, use_cache=False)),
    text("Llama", config=LLAMA, model="LlamaForCausalLM", side="left"),
    text("Mistral", config=LLAMA | dict(sliding_window=6)),
    text("Bloom", config=WORDS | dict(hidden_size=16, n_layer=2, n_head=2, use_cache=False)),
    text("Lfm2", config=LLAMA | dict(layer_types=["conv", "full_attention"]), side="left"),
    text(
        "Mamba",
        config=WORDS | dict(hidden_size=16, state_size=4, num_hidden_layers=2, use_cache=False),
        side="left",
    ),
    text("XLNet", config=WORDS | dict(d_model=16, n_layer=2, n_head=2, d_inner=24, d_head=8)),
    text("MobileBert", config=BERT | dict(embedding_size=8, intra_bottleneck_size=8)),
    text("Qwen2", config=LLAMA, side="left"),
    text("GPTNeoX", config=BERT | dict(use_cache=False)),
    text("Falcon", config=BERT | dict(use_cache=False, alibi=True)),
    text("Rwkv", config=WORDS | dict(hidden_size=16, num_hidden_layers=2), options=NO_CACHE),
]

ARCHITECTURES = {each.name: each for each in SPEECH + CODECS + SYNTHESIS + VISION + LANGUAGE}
