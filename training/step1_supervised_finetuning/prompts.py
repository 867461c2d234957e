"""The prompts on which `tercet compare` tries two models."""

PROMPTS = {
    "English": (
        "Why is the sky blue?",
        "Give me three tips for sleeping better.",
        "Write a short thank-you note to a neighbour who watered my plants.",
        "How do I boil an egg?",
        "Explain what a computer virus is to a six-year-old.",
        "I have a job interview tomorrow and I am nervous. What should I do?",
    ),
    "Chinese": (
        "天空为什么是蓝色的？",
        "请给我三条改善睡眠的建议。",
        "邻居帮我浇了花，请写一张简短的感谢便条。",
        "怎样煮鸡蛋？",
        "请向六岁的孩子解释什么是电脑病毒。",
        "我明天有面试，现在很紧张，该怎么办？",
    ),
    "Japanese": (
        "空はなぜ青いのですか？",
        "よく眠るためのコツを三つ教えてください。",
        "植物に水をやってくれた隣人に、短いお礼のメモを書いてください。",
        "ゆで卵の作り方を教えてください。",
        "コンピューターウイルスとは何か、六歳の子どもに説明してください。",
        "明日面接があって緊張しています。どうすればいいですか？",
    ),
}
