"""Another name for finetune_lm.py, whose default model is distilgpt2."""

from finetune_lm import main

if __name__ == "__main__":
    main()
