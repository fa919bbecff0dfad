from concurrent.futures import ThreadPoolExecutor

import torch

from hf_icv import LinearDecay
from hf_icv.backbone.hooks import Reader, hooked
from tests.support.tiny import assert_close, assert_differs, generate, steer


def test_a_reader_sees_each_pass_of_a_steered_generation_and_changes_nothing(model, prompt):
    steered, seen = steer(model, decay=LinearDecay(3)), []
    unwatched = generate(steered, prompt)
    with hooked(Reader(lambda layer, hidden: seen.append(hidden.clone())), {1: model.model.layers[1]}):
        generate(steered, prompt)  # which first tries whether the model reports its positions
        seen.clear()
        watched = generate(steered, prompt)
    assert all(map(torch.equal, watched, unwatched))

    length = prompt.input_ids.shape[1]
    ids = torch.cat([prompt.input_ids, watched[0][:, -len(seen) : -1]], dim=1)
    whole = steered(ids, prompt_length=length, output_hidden_states=True).hidden_states[2]
    assert_close(torch.cat(seen, dim=1), whole)
    assert_differs(whole, model(ids, output_hidden_states=True).hidden_states[2])


def test_a_reader_sees_neither_other_threads_nor_a_processors_own_passes(model, prompt):
    steered, lengths = steer(model), []

    def processor(input_ids, scores):
        model(input_ids[:, :2])
        return scores

    with hooked(Reader(lambda layer, hidden: lengths.append(hidden.shape[1])), {0: model.model.layers[0]}):
        with ThreadPoolExecutor(1) as other:
            other.submit(model, prompt.input_ids[:, :3]).result()
        steered.generate(**prompt, max_new_tokens=3, min_new_tokens=3, logits_processor=[processor])
    assert lengths == [prompt.input_ids.shape[1], 1, 1]
