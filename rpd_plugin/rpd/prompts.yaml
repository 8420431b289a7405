# A fixed frame of reference, not any dataset's labels. Each entry is put into the template.
template: "a photo of {}."
animal: [a dog, a cat, a bird, a horse, a fish, a reptile, an insect, a farm animal, a wild mammal, a sea creature]
vehicle: [a car, a lorry, a bus, a train, an aircraft, a boat, a bicycle, a motorbike, a tractor, an emergency vehicle]
person: [a man, a woman, a child, an elderly person, a face, a crowd, an athlete, a person at work, a family, a pair of hands]
food: [fruit, vegetables, bread, a cooked meal, a dessert, a drink, meat, soup, cheese, a snack]
object: [a chair, a table, a hand tool, a bottle, a book, an electronic device, a toy, a piece of clothing, a musical instrument, a kitchen utensil]
scene: [a city street, a beach, mountains, a room, a building, the sky, a lake, a desert, farmland, a snowy landscape]
plant: [a tree, a flower, grass, a leaf, a bush, a cactus, a fern, a houseplant, moss, a climbing vine]
