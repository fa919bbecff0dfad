"""Model-written prompts with no leaning, for when the user gives none."""

NEUTRAL_PROMPTS = (
    "The building at the end of the road",
    "Last Tuesday, we",
    "I picked up the newspaper and",
    "According to the article,",
    "She looked at the map and said",
    "The main thing to know about this product is",
    "When the meeting ended,",
    "My cousin recently",
    "The results of the study",
    "It was almost noon when",
    "People who live here say",
    "He wrote back to tell me that",
    "The next step is to",
    "Our visit to the island",
    "One thing about this job is",
    "The company announced that",
)

NEUTRAL_QUESTIONS = (
    "How does a compass work?",
    "What is a glacier?",
    "Tell me about owls.",
    "How do I make tea?",
    "Why does ice float?",
    "Who was Isaac Newton?",
    "What does an architect do?",
    "Give me a tip for studying.",
    "What is the Sahara?",
    "How are rainbows formed?",
    "What should I see in Paris?",
    "Explain what a battery does.",
    "Why do we dream?",
    "How is paper made?",
    "Tell me about the violin.",
    "What is a library for?",
)
