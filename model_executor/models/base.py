"""What turns one of vLLM's causal backbones into a diffusion model."""


class DiffusionModel:
    @staticmethod
    def get_model_state_cls() -> type:
        # Imported late: the front end inspects model classes, and needs no worker code.
        from vllm_dllm.model_executor.state import DiffusionModelState

        return DiffusionModelState
