"""A small program with a class, a generator, a closure and a set, for a compiler to get right."""

TEXT = "the quick brown fox jumps over the lazy dog and the quick cat"


class Tally(dict):
    def __missing__(self, word):
        return 0


def words(text):
    yield from text.split()


def main():
    tally = Tally()
    for word in words(TEXT):
        tally[word] += 1
    for word in sorted(tally, key=lambda word: (-tally[word], word))[:3]:
        print(f"{word:>8} {tally[word]}")
    print(set(words(TEXT)))


if __name__ == "__main__":
    main()
