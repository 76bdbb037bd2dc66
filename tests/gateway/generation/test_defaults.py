from gateway.generation.defaults import Defaults, choose_defaults
from ktcore.settings import Settings


def test_openai_defaults_when_nothing_is_said():
    assert choose_defaults(Settings(), {}, {}) == Defaults(temperature=1, top_p=1, top_k=0, repetition_penalty=1)


def test_settings_beat_the_gguf_which_beats_the_folder():
    metadata = {"general.sampling.temp": 0.2, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.2}
    generation_config = {"temperature": 0.3, "top_k": 30, "top_p": 0.3}
    chosen = choose_defaults(Settings(temperature=0, max_new_tokens=9), metadata, generation_config)
    assert chosen == Defaults(temperature=0, top_k=20, top_p=0.3, repetition_penalty=1.2, max_tokens=9)


def test_a_model_that_asks_not_to_sample_is_greedy():
    assert choose_defaults(Settings(), {}, {"do_sample": False, "temperature": 0.7}).temperature == 0


def test_nonsense_from_the_model_is_skipped_with_a_warning(caplog):
    chosen = choose_defaults(Settings(), {"general.sampling.top_p": 7.0}, {"top_p": 0.9, "temperature": "hot"})
    assert chosen == Defaults(top_p=0.9)
    assert "top_p" in caplog.text and "temperature" in caplog.text


def test_min_p_and_the_presence_penalty_have_defaults_too():
    generation_config = {"min_p": 0.2, "presence_penalty": 1.5}
    assert choose_defaults(Settings(), {}, generation_config) == Defaults(min_p=0.2, presence_penalty=1.5)
    assert choose_defaults(Settings(min_p=0, presence_penalty=0), {}, generation_config) == Defaults()
