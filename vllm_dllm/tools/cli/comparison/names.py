"""`--name`: what the figure and the LaTeX table call a setting."""

from collections.abc import Sequence

from vllm_dllm.frontend.settings import Setting, canonical, label_of, parse_setting, shortened


class Names:
    def __init__(self, pairs: Sequence[Sequence[str]] = ()) -> None:
        """Each pair is a setting's text and its name."""
        given = [(canonical(shortened(parse_setting(text))), name) for text, name in pairs]
        self._given = sorted(given, key=lambda pair: -len(pair[0]))  # the most exact comes first

    def of(self, short: Setting) -> str:
        """Of a `shortened` setting. The options that its name does not cover follow that name."""
        for keys, name in self._given:
            if keys.items() <= canonical(short).items():
                rest = [f"{k}={v}" for k, v in short.items() if k.strip().lower() not in keys]
                return f"{name} ({', '.join(rest)})" if rest else name
        return label_of(short)

    def unused(self, settings: Sequence[Setting]) -> list[str]:
        shorts = [canonical(shortened(setting)).items() for setting in settings]
        return [name for keys, name in self._given if not any(keys.items() <= s for s in shorts)]
