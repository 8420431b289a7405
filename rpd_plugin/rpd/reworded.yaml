# The same seven categories with no prompt in common, to test how much the wording matters.
template: "this picture shows {}"
animal: [a puppy, a kitten, a songbird, a pony, a trout, a lizard, a beetle, some sheep, a fox, a dolphin]
vehicle: [a taxi, a delivery van, a tram, a locomotive, a helicopter, a ferry, a scooter, a racing car, a digger, a canoe]
person: [a boy, a girl, a baby, a grandmother, somebody smiling, an audience, a runner, a nurse, two friends, a portrait]
food: [apples, a salad, a sandwich, a plate of pasta, a cake, a cup of tea, a steak, rice, eggs, biscuits]
object: [a sofa, a lamp, a hammer, a jar, a newspaper, a laptop, a ball, a shoe, a guitar, a saucepan]
scene: [a busy road, the coast, a valley, an office, a castle, clouds, a river, sand dunes, a village, a glacier]
plant: [an oak, a rose, a lawn, foliage, a hedge, a succulent, bamboo, a potted palm, seaweed, ivy]
