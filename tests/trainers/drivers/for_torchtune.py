"""A tokenizer for torchtune.yaml."""


class Words:
    pad_id, max_seq_len = 0, 512

    def encode(self, text, **_):
        return [int(word[1:]) + 3 for word in text.split()]
