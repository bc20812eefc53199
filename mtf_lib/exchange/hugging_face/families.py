"""The Hugging Face families that can be imported and exported."""

from mtf_lib.exchange.hugging_face.bert import BERT, RoBERTa
from mtf_lib.exchange.hugging_face.deepseek import DeepSeekV3
from mtf_lib.exchange.hugging_face.family import Family
from mtf_lib.exchange.hugging_face.gemma import Gemma2, Gemma3
from mtf_lib.exchange.hugging_face.gpt2 import GPT2
from mtf_lib.exchange.hugging_face.gpt_neo import GPTNeo
from mtf_lib.exchange.hugging_face.gpt_neox import GPTNeoX
from mtf_lib.exchange.hugging_face.image_family import ImageFamily
from mtf_lib.exchange.hugging_face.llama import Llama, Mistral
from mtf_lib.exchange.hugging_face.mixtral import Mixtral, OLMoE, Qwen3MoE
from mtf_lib.exchange.hugging_face.phi import Phi3
from mtf_lib.exchange.hugging_face.qwen import Qwen2, Qwen3
from mtf_lib.exchange.hugging_face.resnet import ResNetFamily
from mtf_lib.exchange.hugging_face.t5 import T5, SwitchTransformers
from mtf_lib.exchange.hugging_face.vit import ViTFamily
from mtf_lib.exchange.hugging_face.whisper import WhisperFamily

# Where several can hold a model, an export takes the first.
FAMILIES: tuple[Family, ...] = (
    *(SwitchTransformers(), T5()),
    *(GPT2(), GPTNeo()),
    *(Llama(), Mistral(), Qwen2(), Qwen3(), Gemma2(), Gemma3(), Phi3(), GPTNeoX()),
    *(Mixtral(), Qwen3MoE(), OLMoE(), DeepSeekV3()),
    *(BERT(), RoBERTa(), WhisperFamily()),
)
IMAGE_FAMILIES: dict[str, ImageFamily] = {x.model_type: x for x in (ResNetFamily(), ViTFamily())}
